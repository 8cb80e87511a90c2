//! A client's certificate, as its identity.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::ClientCertVerifier;
use x509_parser::extensions::GeneralName;

pub struct Certificate {
    /// Its DNS names, URIs and addresses, or if it has none its common name, in lower case.
    pub(super) names: Vec<String>,
    chain: Vec<CertificateDer<'static>>,
    /// Who last vouched for it, and when.
    vouched: Mutex<Option<(Weak<dyn ClientCertVerifier>, Instant)>>,
}

impl Certificate {
    /// For a chain whose key the client has proved to hold.
    pub fn new(chain: &[CertificateDer<'static>]) -> Option<Self> {
        let (_, leaf) = x509_parser::parse_x509_certificate(chain.first()?).ok()?;
        let alternatives = leaf.subject_alternative_name().ok()?;
        let mut names: Vec<_> = (alternatives
            .iter()
            .flat_map(|names| &names.value.general_names))
        .filter_map(|name| match name {
            GeneralName::DNSName(name) | GeneralName::URI(name) | GeneralName::RFC822Name(name) => {
                Some(*name)
            }
            _ => None,
        })
        .collect();
        if names.is_empty() {
            names.extend(
                leaf.subject()
                    .iter_common_name()
                    .filter_map(|name| name.as_str().ok()),
            );
        }
        Some(Self {
            names: names.into_iter().map(str::to_ascii_lowercase).collect(),
            chain: chain.to_vec(),
            vouched: Mutex::default(),
        })
    }

    /// The handshake is not enough: a connection outlives reloads and expiry, and a resumed one
    /// was not checked at all.
    pub(super) fn is_trusted(&self, verifier: &Arc<dyn ClientCertVerifier>) -> bool {
        let mut vouched = self.vouched.lock();
        let holds = |(by, at): &(Weak<_>, Instant)| {
            std::ptr::addr_eq(by.as_ptr(), Arc::as_ptr(verifier)) && at.elapsed() < RECHECK
        };
        if !vouched.as_ref().is_some_and(holds) {
            let verified = (self.chain.split_first()).and_then(|(leaf, rest)| {
                verifier
                    .verify_client_cert(leaf, rest, UnixTime::now())
                    .ok()
            });
            *vouched = verified.map(|_| (Arc::downgrade(verifier), Instant::now()));
        }
        vouched.is_some()
    }
}

const RECHECK: Duration = Duration::from_secs(60);
