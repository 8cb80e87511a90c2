//! The real flows, against `oidc-provider`.

use futures_util::future::join_all;
use serde_json::{Value, json};

use super::driver::Step;
use super::programs::{installed, node};
use super::server::Server;
use crate::support::*;

#[tokio::test]
async fn an_official_client_discovers_authorizes_and_calls() {
    let (provider, upstream) = (Server::provider(3600).await, Upstream::modern("a"));
    for (path, tool, more) in [
        ("/mcp", "a__echo", ""),
        ("/mcp/a", "echo", "protect = { scopes = ['mcp'] }"),
    ] {
        let weir = guarded_by(&provider, &upstream.config(more)).await;
        let mut client = node();
        client
            .arg(installed("node/dist/authorize.js"))
            .args([&weir.url(path), tool]);
        let output = within("the client", client.output()).await.unwrap();
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        let result: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(result["content"][0]["text"], "a/echo");
    }
}

/// The protected upstream is another weir, which checks each token's audience and expiry.
#[tokio::test]
async fn weir_logs_in_survives_a_restart_and_refreshes_once_under_100_calls() {
    let (provider, upstream) = (Server::provider(LIFETIME).await, Upstream::modern("a"));
    let protected = guarded_by(&provider, &upstream.config("")).await;
    let table = format!(
        "[[upstream]]\nname = 'p'\nurl = '{}'\nlazy = true\n",
        protected.url("/mcp/a")
    );
    let weir = Weir::start(&format!("{table}oauth = {{}}")).await;
    weir.setup().log_in(&["p"]).await;
    let expired = tokio::time::sleep(std::time::Duration::from_secs(LIFETIME));

    let weir = weir.restart().await;
    expired.await;
    let client = Client::new(&weir);
    for answer in join_all((0..100).map(|_| client.call("p__echo").into_future())).await {
        assert_eq!(answer.said(), "a/echo");
    }
    let grants = async || {
        serde_json::from_str::<Value>(
            &Browser::new()
                .open(&format!("{}/grants", provider.url()))
                .await
                .text,
        )
        .unwrap()
    };
    assert_eq!(
        grants().await,
        json!({"authorization_code": 1, "refresh_token": 1})
    );

    weir.setup().write(".env", "SECRET=secret-of-the-service");
    let keys = format!(
        "issuer = '{}', client_id = 'service', client_secret_env = 'SECRET'",
        provider.url()
    );
    weir.reload(&format!(
        "{table}oauth = {{ grant = 'client_credentials', {keys} }}"
    ))
    .await;
    assert_eq!(client.call("p__echo").await.said(), "a/echo");
    assert_eq!(grants().await["client_credentials"], 1);
}

#[tokio::test]
async fn npx_runs_a_server_in_the_sandbox() {
    let (setup, packages) = (
        Setup::new().env("PATH", std::env::var_os("PATH").unwrap()),
        installed("node"),
    );
    let (all, directory) = (setup.path(""), setup.path("files"));
    let config = format!(
        "[[upstream]]\nname = 'a'\ncommand = 'npx'\nargs = ['--no', '--offline', 'mcp-server-filesystem', {directory:?}, {all:?}]\n\
        cwd = {packages:?}\nsandbox = true\nread_only_paths = [{packages:?}]\nstate_dir = 'files'\nisolation = 'shared'"
    );
    let weir = setup.start(&config).await;
    let call = async |Step { params, .. }| Client::new(&weir).request("tools/call", params).await;
    let written = call(Step::call(
        "a__write_file",
        json!({"path": directory.join("note"), "content": "kept"}),
    ))
    .await;
    assert!(written.said().contains("Successfully"), "{written:?}");
    assert_eq!(
        std::fs::read_to_string(directory.join("note")).unwrap(),
        "kept"
    );
    let refused = call(Step::call(
        "a__read_text_file",
        json!({"path": weir.setup().path("weir.toml")}),
    ))
    .await;
    assert!(refused.said().contains("EACCES"), "{refused:?}");
}

async fn guarded_by(provider: &Server, upstream: &str) -> Weir {
    let issuer = format!(
        "[[auth.issuer]]\nurl = '{}'\nscopes = ['mcp']\nallow = ['*']",
        provider.url()
    );
    Setup::new()
        .start_public(&format!("{upstream}{issuer}"))
        .await
}

/// In seconds, of the token that a login gives.
const LIFETIME: u64 = 2;
