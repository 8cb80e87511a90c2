//! An issuer of access tokens: a key, and a mock that publishes it.

use std::time::SystemTime;

use anyhow::{Result, anyhow};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use ring::rand::SystemRandom;
use ring::signature::{Ed25519KeyPair, KeyPair};
use serde_json::json;

use super::lab::{Lab, Upstream};

pub(super) struct Issuer {
    /// As long as those that hosted issuers give.
    pub(super) token: String,
    /// weir's tables for trusting it.
    pub(super) tables: String,
    _mock: Upstream,
}

impl Issuer {
    pub(super) async fn start(lab: &Lab) -> Result<Self> {
        let key = Ed25519KeyPair::generate_pkcs8(&SystemRandom::new()).ok();
        let key = (key.and_then(|key| Ed25519KeyPair::from_pkcs8(key.as_ref()).ok()))
            .ok_or_else(|| anyhow!("no key could be made"))?;
        let public = BASE64_URL_SAFE_NO_PAD.encode(key.public_key());
        let keys = json!({"keys": [{"kty": "OKP", "crv": "Ed25519", "kid": "1", "x": public}]});
        let mock = lab.mock(&["--document", &keys.to_string()]).await?;

        let (url, expiry) = (
            mock.url(""),
            SystemTime::UNIX_EPOCH.elapsed()?.as_secs() + 3600,
        );
        let groups = Vec::from_iter((0..32).map(|n| format!("department-{n}")));
        let parts = [
            json!({"alg": "EdDSA", "kid": "1"}),
            json!({"iss": url, "sub": "agent", "aud": "weir", "exp": expiry, "groups": groups}),
        ];
        let signed = parts
            .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()))
            .join(".");
        let signature = BASE64_URL_SAFE_NO_PAD.encode(key.sign(signed.as_bytes()));
        Ok(Self {
            token: format!("{signed}.{signature}"),
            tables: format!(
                "[[auth.issuer]]\nurl = '{url}'\njwks_url = '{url}/keys'\naudiences = ['weir']\n\
                 [[caller]]\nname = 'agents'\ngroups = ['department-31']\n"
            ),
            _mock: mock,
        })
    }
}
