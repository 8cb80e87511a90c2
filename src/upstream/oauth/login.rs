//! Making a grant: settling its terms, registering weir if need be, and storing the result.

use http::{Request, header};
use serde::Deserialize;
use serde_json::{Value, json};
use url::Url;

use super::authority::{Authority, unsupported};
use super::client::{BASIC, Client, POST};
use super::discovery::{self, Protected};
use super::{Flow, GRANTS, Grant, Intent, Stored, Terms};
use crate::store::{Expect, Table};
use crate::upstream::web;
use crate::wire::failure::{Failure, Kind};

impl Grant {
    /// Returns the URL to send the person to, who comes back to `redirect`.
    pub async fn begin_login(
        &self,
        redirect: &str,
        browser: Option<String>,
    ) -> Result<Url, Failure> {
        let (authority, mut terms) = self.negotiate(Some(redirect)).await?;
        let earlier = self.load().await.ok().map(|(_, stored)| stored);
        if terms.client.is_configured
            && earlier
                .as_ref()
                .is_some_and(|old| old.terms.issuer != terms.issuer)
        {
            let what = "now names another authorization server than its client_id was used at; set oauth.issuer, or log out";
            return Err(Failure::new(Kind::IssuerMismatch, what));
        }
        let earlier = earlier.filter(|old| old.terms.issuer == terms.issuer);
        let earlier = earlier
            .iter()
            .flat_map(|old| old.terms.scopes.iter().chain(&old.wanted_scopes));
        let offline = authority
            .scopes_supported
            .iter()
            .flatten()
            .filter(|scope| *scope == "offline_access");
        // With that scope alone, a server would not add its default ones.
        let offline = offline.filter(|_| !terms.scopes.is_empty());
        terms.scopes = discovery::scopes(
            terms
                .scopes
                .iter()
                .chain(earlier)
                .chain(offline)
                .map(String::as_str),
        );
        let intent = Intent {
            upstream: self.upstream.clone(),
            holder: self.holder.clone(),
            owner: Some(self.owner.clone()),
            redirect: redirect.to_owned(),
            browser,
        };
        Flow::begin(
            (&self.web, &self.vault),
            &authority,
            terms,
            &self.config.params,
            intent,
        )
        .await
    }

    /// `query` is that of the callback. The tokens go to the flow's holder.
    pub async fn finish_login(&self, flow: Flow, query: &str) -> Result<(), Failure> {
        let redeemed = flow
            .redeem(&self.web, self.config.client.as_ref(), query)
            .await;
        if redeemed
            .as_ref()
            .is_err_and(|failure| failure.detail.as_deref() == Some("invalid_client"))
        {
            let key = self.client_key(&flow.terms.issuer, &flow.intent.redirect);
            self.vault.delete(&CLIENTS, &key, Expect::Anything).await?;
        }
        let stored = Stored {
            id: fastrand::u64(..),
            tokens: Some(redeemed?),
            holder: flow.intent.holder,
            target: self.target.clone(),
            terms: flow.terms,
            wanted_scopes: Vec::new(),
        };
        let key = format!("{}\n{}", self.owner, stored.holder.id);
        self.vault
            .put(&GRANTS, &key, Expect::Anything, &stored)
            .await?;
        let caller = Some(&stored.holder.name).filter(|name| !name.is_empty());
        tracing::info!(upstream = self.upstream, caller, "logged in");
        Ok(())
    }

    /// Without a `redirect` the grant is one that needs no person.
    pub(super) async fn negotiate(
        &self,
        redirect: Option<&str>,
    ) -> Result<(Authority, Terms), Failure> {
        let config = &self.config;
        let mut named = Protected {
            issuers: Vec::new(),
            resource: String::new(),
            scopes: Vec::new(),
        };
        if self.target.is_some() && (config.issuer.is_none() || config.resource.is_none()) {
            named = Protected::discover(&self.web, config.resource.is_some()).await?;
        }
        let issuer = (config.issuer.as_ref().or(named.issuers.first()))
            .ok_or_else(|| unsupported("names no authorization server"))?;
        let authority = Authority::discover(&self.web, issuer, &config.endpoint_origins).await?;
        let token_endpoint = authority.token_endpoint()?.into();
        let client = match &config.client {
            Some(client) => Client::configured(client, &authority)?,
            None => {
                self.introduce(&authority, redirect.unwrap_or_default())
                    .await?
            }
        };
        let terms = Terms {
            issuer: issuer.clone(),
            token_endpoint,
            client,
            resource: config
                .resource
                .clone()
                .or(self.target.as_ref().map(|_| named.resource)),
            scopes: config.scopes.clone().unwrap_or(named.scopes),
        };
        Ok((authority, terms))
    }

    /// By a metadata document if the server reads those, and else by registering.
    async fn introduce(&self, authority: &Authority, redirect: &str) -> Result<Client, Failure> {
        let own = (redirect
            .strip_suffix("/callback")
            .filter(|base| base.starts_with("https://")))
        .map(|base| format!("{base}/client.json"));
        let document = self.config.client_metadata_url.clone().or(own);
        if let (Some(id), Some(true)) = (document, authority.client_id_metadata_document_supported)
        {
            return Ok(Client {
                id,
                secret: None,
                posts_secret: false,
                is_configured: false,
            });
        }
        let key = self.client_key(&authority.issuer, redirect);
        if let Some(client) = self
            .vault
            .get(&CLIENTS, &key)
            .await?
            .and_then(|entry| entry.value)
        {
            return Ok(client);
        }
        let client = self.register(authority, redirect).await?;
        self.vault
            .put(&CLIENTS, &key, Expect::Anything, &client)
            .await?;
        Ok(client)
    }

    async fn register(&self, authority: &Authority, redirect: &str) -> Result<Client, Failure> {
        #[derive(Deserialize)]
        struct Registered {
            client_id: String,
            client_secret: Option<String>,
            token_endpoint_auth_method: Option<String>,
        }

        let method = match &authority.token_endpoint_auth_methods_supported {
            None => Some(BASIC),
            Some(offered) => ["none", BASIC, POST]
                .into_iter()
                .find(|method| offered.iter().any(|one| one == method)),
        };
        let method = method.ok_or_else(|| {
            unsupported(
                "has an authorization server whose ways to authenticate a client weir lacks",
            )
        })?;
        let mut metadata = client_metadata(redirect);
        metadata["token_endpoint_auth_method"] = method.into();
        let request = Request::post(authority.registration_endpoint()?.as_str())
            .header(header::CONTENT_TYPE, "application/json")
            .header(header::ACCEPT, "application/json")
            .body(metadata.to_string().into());
        let response = self.web.send(request.map_err(web::invalid)?).await?;
        let registered: Registered = (serde_json::from_slice(response.body()).ok())
            .filter(|_| response.status().is_success())
            .ok_or_else(|| {
                unsupported("has an authorization server that would not register weir; give weir an oauth.client_id")
                    .because(format_args!("HTTP {}", response.status()))
            })?;
        let method = registered
            .token_endpoint_auth_method
            .as_deref()
            .unwrap_or(method);
        Ok(Client {
            id: registered.client_id,
            secret: registered.client_secret.filter(|_| method != "none"),
            posts_secret: method == POST,
            is_configured: false,
        })
    }

    fn client_key(&self, issuer: &str, redirect: &str) -> String {
        format!("{}\n{issuer}\n{redirect}", self.owner)
    }
}

/// How weir describes itself to an authorization server.
pub fn client_metadata(redirect: &str) -> Value {
    json!({
        "client_name": "weir",
        "application_type": if redirect.starts_with("https://") { "web" } else { "native" },
        "redirect_uris": [redirect],
        "grant_types": ["authorization_code", "refresh_token"],
        "response_types": ["code"],
        "token_endpoint_auth_method": "none",
    })
}

/// Registrations, for the logins that follow. Servers drop them silently, so weir does too.
const CLIENTS: Table<Client> =
    Table::new("clients", Some(std::time::Duration::from_secs(24 * 3600)));
