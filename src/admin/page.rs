//! The status page: one document, whose policy lets nothing run or load but what is in it.

use std::sync::LazyLock;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::{HeaderValue, StatusCode, header};
use ring::digest::{SHA256, digest};

use super::Response;

pub(super) fn respond(status: StatusCode) -> Response {
    static PAGE: LazyLock<(String, String)> = LazyLock::new(|| {
        let (style, script) = (include_str!("page/style.css"), include_str!("page/app.js"));
        let [style_hash, script_hash] =
            [style, script].map(|text| BASE64_STANDARD.encode(digest(&SHA256, text.as_bytes())));
        let inline = format!("<style>{style}</style><script type=\"module\">{script}</script>");
        let policy = format!(
            "default-src 'none'; style-src 'sha256-{style_hash}'; script-src 'sha256-{script_hash}'; \
             connect-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'"
        );
        (
            include_str!("page/index.html").replacen("<!-- inline -->", &inline, 1),
            policy,
        )
    });
    let mut response = super::respond(status, "text/html; charset=utf-8", PAGE.0.as_bytes());
    response.headers_mut().extend(
        HeaderValue::from_str(&PAGE.1).map(|policy| (header::CONTENT_SECURITY_POLICY, policy)),
    );
    response
}
