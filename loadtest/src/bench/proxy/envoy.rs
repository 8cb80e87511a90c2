//! Envoy with its `mcp_router` filter, which merges legacy servers and renames their tools.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde_json::{Value, json};

use super::{Product, Proxy};
use crate::bench::daemon::{self, Daemon};
use crate::bench::lab::{Lab, Upstream};
use crate::load::{Era, Target};

pub(crate) async fn start(lab: &Lab, program: &Path, upstream: &Upstream) -> Result<Proxy> {
    let listen = daemon::free_address()?;
    let config = config(listen, upstream.address).to_string();
    let directory = tempfile::tempdir()?;
    fs::write(directory.path().join("envoy.json"), config)?;

    let mut command = Command::new(program);
    command.args(["-c", "envoy.json", "--concurrency", "1"]);
    command.args(["--disable-hot-restart", "--log-level", "error"]);
    let mut daemon = Daemon::spawn("Envoy", command, directory, &[lab.cores.proxy])?;
    daemon.listening(listen).await?;
    Ok(Proxy {
        name: Product::Envoy.with("mcp_router"),
        target: Target {
            era: Era::Legacy,
            ..super::target(listen, upstream)
        },
        prefix: "mock__",
        daemon,
    })
}

fn config(listen: SocketAddr, upstream: SocketAddr) -> Value {
    let socket =
        |at: SocketAddr| json!({"socket_address": {"address": at.ip(), "port_value": at.port()}});
    // With a single server, the router would not rename.
    let servers = ["mock", "spare"]
        .map(|name| json!({"name": name, "mcp_cluster": {"cluster": "mock", "path": "/mcp"}}));
    let manager = json!({
        "@type": format!("{FILTERS}.network.http_connection_manager.v3.HttpConnectionManager"),
        "stat_prefix": "edge",
        "generate_request_id": false,
        "route_config": {"virtual_hosts": [{
            "name": "all",
            "domains": ["*"],
            "routes": [{"match": {"prefix": "/"}, "route": {"cluster": "mock"}}],
        }]},
        "http_filters": [
            {"name": "mcp", "typed_config": {"@type": format!("{FILTERS}.http.mcp.v3.Mcp")}},
            {"name": "mcp_router", "typed_config": {
                "@type": format!("{FILTERS}.http.mcp_router.v3.McpRouter"),
                "servers": servers,
            }},
        ],
    });
    json!({
        // The other peers keep no statistics and make no request ids either.
        "stats_config": {"stats_matcher": {"reject_all": true}},
        "static_resources": {
            "listeners": [{
                "address": socket(listen),
                "filter_chains": [{"filters": [{"name": "http", "typed_config": manager}]}],
            }],
            "clusters": [{"name": "mock", "load_assignment": {
                "cluster_name": "mock",
                "endpoints": [{"lb_endpoints": [{"endpoint": {"address": socket(upstream)}}]}],
            }}],
        },
    })
}

const FILTERS: &str = "type.googleapis.com/envoy.extensions.filters";
