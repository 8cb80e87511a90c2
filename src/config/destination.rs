//! A URL to which weir posts on its own account: a webhook or a collector.

use http::{HeaderMap, HeaderValue, header};
use url::Url;

use super::reader::{Field, Table};
use super::secret::Named;
use super::transport::check_url;
use super::upstream::{Link, read_header};

#[derive(Clone, PartialEq)]
pub struct Destination {
    pub url: Url,
    pub headers: HeaderMap,
    pub link: Link,
}

impl Destination {
    pub(super) fn read(table: &mut Table<'_>, link: &Link) -> Option<Self> {
        let mut link = link.clone();
        table.set(&mut link.allow_http, "allow_http", Field::boolean);
        table.section("tls", |table| link.tls.update(table));
        let mut headers: HeaderMap = table
            .section("headers", Table::entries)
            .iter()
            .filter_map(read_header)
            .collect();
        if let Some(named) = Named::read(table, "bearer_token_env", "bearer_token_file")
            && let Some(token) = named.essential()
        {
            let value = HeaderValue::try_from(token.bearer()).ok();
            headers.extend(
                (named.field.require(value, "is not valid in a header"))
                    .map(|value| (header::AUTHORIZATION, value)),
            );
        }
        let (field, text) = Named::plain_or_secret(table, ["url", "url_env", "url_file"])
            .map_err(|()| table.missing("url", "is missing; say where to send"))
            .ok()?;
        Some(Self {
            url: field.accept(check_url(&text?, link.allow_http))?,
            headers,
            link,
        })
    }
}
