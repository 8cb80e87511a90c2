//! Requests that are not MCP, to URLs that weir may have been told of by a peer: OAuth metadata,
//! keys and tokens.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Request, Response, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use tokio_util::task::AbortOnDropHandle;
use url::{Origin, Position, Url};

use super::dial::{Dialer, Network};
use super::exchange::USER_AGENT;
use crate::config::{Destination, HttpVersion, Link, Transport};
use crate::wire::failure::Failure;

pub struct Web {
    pub link: Link,
    /// The server on whose account the requests are made. Only it is shown the link's client
    /// certificate, and the others may be no nearer to weir than it is.
    pub home: Url,
    /// Those that the config names, wherever they are.
    pub trusted: Vec<Origin>,
    pub network: Arc<Network>,
}

impl Web {
    /// `None` if there is no such document. It follows redirects, and so sends no credential.
    pub async fn get<T: DeserializeOwned>(&self, url: &str) -> Result<Option<T>, Failure> {
        let mut url = parse(url)?;
        for _ in 0..=MAX_REDIRECTS {
            let request = Request::get(url.as_str()).header(header::ACCEPT, "application/json");
            let response = self
                .send(request.body(Vec::new()).map_err(invalid)?)
                .await?;
            let location = response
                .headers()
                .get(header::LOCATION)
                .and_then(|to| to.to_str().ok());
            match (response.status().as_u16(), location) {
                (200, _) => return Ok(serde_json::from_slice(response.body()).ok()),
                (300..400, Some(location)) => url = url.join(location).map_err(invalid)?,
                (status @ (429 | 500..), _) => {
                    return Err(unreachable(&url, format_args!("HTTP {status}")));
                }
                _ => return Ok(None),
            }
        }
        Err(unreachable(&url, "too many redirects"))
    }

    /// It follows no redirect.
    pub async fn send(&self, request: Request<Vec<u8>>) -> Result<Response<Vec<u8>>, Failure> {
        let url = parse(&request.uri().to_string())?;
        let sent = tokio::time::timeout(TIMEOUT, Box::pin(self.exchange(&url, request))).await;
        sent.unwrap_or_else(|_| Err(unreachable(&url, "no answer in time")))
    }

    /// For a URL that weir requests, or sends a person to.
    pub fn check(&self, url: &Url) -> Result<(), Failure> {
        let is_local = || match url.host() {
            Some(url::Host::Domain(name)) => name == "localhost" || name.ends_with(".localhost"),
            Some(url::Host::Ipv4(ip)) => ip.is_loopback(),
            Some(url::Host::Ipv6(ip)) => ip.is_loopback(),
            None => false,
        };
        let may_be_plain = || self.link.allow_http || self.is_named(url) || is_local();
        let fault = match url.scheme() {
            _ if !self
                .link
                .allowed_hosts
                .permits(url.host_str().unwrap_or_default()) =>
            {
                "named a host that its allowed_hosts does not have"
            }
            "https" => return Ok(()),
            "http" if may_be_plain() => return Ok(()),
            _ => "named a URL that is not https",
        };
        Err(refused(fault, url))
    }

    async fn exchange(
        &self,
        url: &Url,
        request: Request<Vec<u8>>,
    ) -> Result<Response<Vec<u8>>, Failure> {
        self.check(url)?;
        let failed = |failure: Failure| unreachable(url, failure);
        let dialer = self.dialer(url)?;
        // The addresses that are judged are the ones connected to, so a name cannot change between.
        let addresses = dialer.resolve().await.map_err(failed)?;
        let nearest = addresses
            .iter()
            .copied()
            .map(Zone::of)
            .filter(|zone| *zone != Zone::Public);
        if let (zones @ [_, ..], false) = (&nearest.collect::<Vec<_>>()[..], self.is_named(url)) {
            let home = self.home_zones().await.map_err(failed)?;
            if !zones
                .iter()
                .all(|zone| home.iter().all(|home| zone.is_open_from(*home)))
            {
                return Err(refused(
                    "named a URL that leads to a private or local address",
                    url,
                ));
            }
        }

        let io = TokioIo::new(dialer.connect(&addresses).await.map_err(failed)?.io);
        let (mut head, body) = request.into_parts();
        head.uri = url[Position::BeforePath..Position::AfterQuery]
            .parse()
            .map_err(invalid)?;
        let host = HeaderValue::from_str(&url[Position::BeforeHost..Position::AfterPort]);
        head.headers.insert(header::HOST, host.map_err(invalid)?);
        head.headers.entry(header::USER_AGENT).or_insert(USER_AGENT);
        let answered = async {
            let (mut sender, connection) = hyper::client::conn::http1::handshake(io).await?;
            let _driver = AbortOnDropHandle::new(tokio::spawn(connection));
            let request = Request::from_parts(head, Full::new(Bytes::from(body)));
            let (head, body) = sender.send_request(request).await?.into_parts();
            let body = Limited::new(body, MAX_BODY).collect().await?.to_bytes();
            Ok::<_, Box<dyn std::error::Error + Send + Sync>>(Response::from_parts(
                head,
                body.into(),
            ))
        };
        answered.await.map_err(|error| unreachable(url, error))
    }

    fn is_named(&self, url: &Url) -> bool {
        self.home.origin() == url.origin() || self.trusted.contains(&url.origin())
    }

    async fn home_zones(&self) -> Result<Vec<Zone>, Failure> {
        if self.link.socket.is_some() {
            return Ok(vec![Zone::Loopback]);
        }
        Ok(self
            .dialer(&self.home)?
            .resolve()
            .await?
            .into_iter()
            .map(Zone::of)
            .collect())
    }

    fn dialer(&self, url: &Url) -> Result<Dialer, Failure> {
        let mut link = self.link.clone();
        (link.http_version, link.transport) = (HttpVersion::One, Transport::Http);
        if url.origin() != self.home.origin() {
            (link.socket, link.tls.identity, link.tls.server_name) = (None, None, None);
            link.tls.insecure = false;
        }
        Dialer::new(url, &link, &self.network).map_err(|error| unreachable(url, error))
    }
}

/// Posts to a URL that the config names.
pub struct Courier {
    web: Web,
    headers: HeaderMap,
}

impl Courier {
    pub fn new(destination: &Destination, network: &Arc<Network>) -> Self {
        let web = Web {
            link: destination.link.clone(),
            home: destination.url.clone(),
            trusted: Vec::new(),
            network: network.clone(),
        };
        Self {
            web,
            headers: destination.headers.clone(),
        }
    }

    /// `path` goes after the URL's own. The error is fit for the log.
    pub async fn post(&self, path: &str, media_type: &str, body: Vec<u8>) -> Result<(), String> {
        let mut url = self.web.home.clone();
        if !path.is_empty() {
            url.set_path(&[self.web.home.path().trim_end_matches('/'), path].concat());
        }
        let mut request = Request::post(url.as_str())
            .header(header::CONTENT_TYPE, media_type)
            .body(body)
            .map_err(|error| error.to_string())?;
        request.headers_mut().extend(self.headers.clone());
        match self.web.send(request).await {
            Ok(response) if response.status().is_success() => Ok(()),
            Ok(response) => Err(format!("HTTP {}", response.status().as_u16())),
            Err(failure) => Err(failure.detail.as_deref().unwrap_or(failure.what).to_owned()),
        }
    }
}

/// How near to weir an address is.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Zone {
    Public,
    Private,
    /// Where clouds keep their metadata and credentials.
    LinkLocal,
    Loopback,
}

impl Zone {
    fn of(ip: IpAddr) -> Self {
        match ip.to_canonical() {
            ip if ip.is_loopback() || ip.is_unspecified() => Self::Loopback,
            IpAddr::V4(ip) => match ip.octets() {
                [0, ..] => Self::Loopback,
                [169, 254, ..] | [100, 100, 100, 200] | [168, 63, 129, 16] => Self::LinkLocal,
                [100, 64..128, ..] | [192, 0, 0, _] | [198, 18..20, ..] | [224..=255, ..] => {
                    Self::Private
                }
                _ if ip.is_private() => Self::Private,
                _ => Self::Public,
            },
            IpAddr::V6(ip) => match ip.segments() {
                [0xfe80..0xfec0, ..] | [0xfd00, 0xec2, ..] => Self::LinkLocal,
                // NAT64 and 6to4 lead to the IPv4 address inside.
                [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
                    Self::of(IpAddr::V4((u32::from(high) << 16 | u32::from(low)).into()))
                }
                [0x2000..0x4000, ..] => Self::Public,
                _ => Self::Private,
            },
        }
    }

    /// Whether a server in `home` may send weir here.
    fn is_open_from(self, home: Self) -> bool {
        self == Self::Public || self == home || (self, home) == (Self::Private, Self::Loopback)
    }
}

pub fn parse(url: &str) -> Result<Url, Failure> {
    Url::parse(url).map_err(invalid)
}

pub fn invalid(error: impl std::fmt::Display) -> Failure {
    Failure::protocol("has OAuth metadata that is not valid")
        .because(error)
        .no_outage()
}

/// A path or query may hold a key, so only the origin is logged.
fn refused(what: &'static str, url: &Url) -> Failure {
    Failure::protocol(what)
        .because(url.origin().ascii_serialization())
        .no_outage()
}

fn unreachable(url: &Url, cause: impl std::fmt::Display) -> Failure {
    Failure::unavailable("has an authorization server that could not be reached")
        .because(format_args!(
            "{}: {cause}",
            url.origin().ascii_serialization()
        ))
        .no_outage()
}

pub const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 3;
const MAX_BODY: usize = 1024 * 1024;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_can_lead_only_to_addresses_as_far_away_as_its_own() {
        let zone = |ip: &str| Zone::of(ip.parse().unwrap());
        let homes = ["93.184.216.34", "10.0.0.1", "127.0.0.1"].map(zone);
        for (addresses, expected) in [
            (
                &["8.8.8.8", "2606:4700::1", "64:ff9b::808:808"][..],
                [true; 3],
            ),
            (
                &[
                    "172.16.0.1",
                    "192.168.1.1",
                    "100.64.0.1",
                    "fc00::1",
                    "::ffff:10.0.0.1",
                    "2002:a00:1::",
                ],
                [false, true, true],
            ),
            (
                &[
                    "127.9.9.9",
                    "::1",
                    "0.0.0.0",
                    "::",
                    "::ffff:127.0.0.1",
                    "64:ff9b::7f00:1",
                ],
                [false, false, true],
            ),
            (
                &[
                    "169.254.169.254",
                    "fe80::1",
                    "fd00:ec2::254",
                    "::ffff:169.254.0.1",
                ],
                [false; 3],
            ),
        ] {
            for address in addresses {
                assert_eq!(
                    homes.map(|home| zone(address).is_open_from(home)),
                    expected,
                    "{address}"
                );
            }
        }
    }
}
