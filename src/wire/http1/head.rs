use std::mem::MaybeUninit;

use super::{Body, Error, MAX_HEAD, MAX_HEADERS, decimal, is_named};

pub struct RequestHead<'a> {
    pub method: &'a str,
    /// From the target if that is a whole URL, else from `Host`.
    pub host: Option<&'a [u8]>,
    /// Without the query.
    pub path: &'a str,
    target: &'a str,
    /// It is HTTP/1.0.
    pub is_old: bool,
    pub keeps_alive: bool,
    pub expects_continue: bool,
    pub body: Body,
    pub size: usize,
}

impl<'a> RequestHead<'a> {
    /// The head at the start of `input`, or `None` if it is not all there. `header` gets each
    /// header that is not HTTP/1's own.
    #[inline]
    pub fn parse(
        input: &'a [u8],
        mut header: impl FnMut(&'a str, &'a [u8]),
    ) -> Result<Option<Self>, Error> {
        let mut headers = [const { MaybeUninit::uninit() }; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut []);
        let Some(size) = size_of_head(
            request.parse_with_uninit_headers(input, &mut headers),
            input,
        )?
        else {
            return Ok(None);
        };
        let mut framing = Framing::new(request.version);
        let (mut host, mut expects_continue) = (None, false);
        for &httparse::Header { name, value } in &*request.headers {
            if is_named(name, b"host") {
                if host.replace(value).is_some() {
                    return Err(Error::Malformed("Host appears twice"));
                }
            } else if is_named(name, b"expect") {
                expects_continue = value.eq_ignore_ascii_case(b"100-continue");
            } else if !framing.note(name, value)? {
                header(name, value);
            }
        }
        if host.is_none() && !framing.is_old {
            return Err(Error::Malformed("Host is missing"));
        }

        let (authority, path) = split_target(request.path.unwrap_or_default());
        Ok(Some(Self {
            method: request.method.unwrap_or_default(),
            host: authority.map(str::as_bytes).or(host),
            path,
            target: request.path.unwrap_or_default(),
            is_old: framing.is_old,
            keeps_alive: framing.keeps_alive(),
            expects_continue: expects_continue && !framing.is_old,
            body: framing.body()?.unwrap_or(Body::sized(0)),
            size,
        }))
    }

    pub fn query(&self) -> &'a str {
        self.target.split_once('?').map_or("", |(_, query)| query)
    }
}

pub struct ResponseHead {
    pub status: u16,
    pub keeps_alive: bool,
    pub body: Body,
    pub size: usize,
}

impl ResponseHead {
    /// Like [`RequestHead::parse`], for the response to a `POST` or `DELETE`.
    #[inline]
    pub fn parse(input: &[u8], mut header: impl FnMut(&str, &[u8])) -> Result<Option<Self>, Error> {
        let mut headers = [const { MaybeUninit::uninit() }; MAX_HEADERS];
        let mut response = httparse::Response::new(&mut []);
        let parser = httparse::ParserConfig::default();
        let parsed = parser.parse_response_with_uninit_headers(&mut response, input, &mut headers);
        let Some(size) = size_of_head(parsed, input)? else {
            return Ok(None);
        };
        let mut framing = Framing::new(response.version);
        for &httparse::Header { name, value } in &*response.headers {
            if !framing.note(name, value)? {
                header(name, value);
            }
        }
        let status = response.code.unwrap_or_default();
        let body = match (status, framing.body()?) {
            (..100 | 101, _) => {
                return Err(Error::Malformed(
                    "the status is not one that a request can get",
                ));
            }
            (100..200 | 204 | 304, _) => Body::sized(0),
            (_, body) => body.unwrap_or_else(Body::until_close),
        };
        Ok(Some(Self {
            status,
            keeps_alive: framing.keeps_alive() && !body.ends_on_close(),
            body,
            size,
        }))
    }

    /// Another head follows.
    pub fn is_interim(&self) -> bool {
        self.status < 200
    }
}

/// What the headers of one message say about its body and its connection.
#[derive(Default)]
struct Framing {
    is_old: bool,
    length: Option<u64>,
    chunked: bool,
    close: bool,
    keep_alive: bool,
}

impl Framing {
    fn new(minor_version: Option<u8>) -> Self {
        Self {
            is_old: minor_version == Some(0),
            ..Self::default()
        }
    }

    /// Takes note of a header. Returns whether it was one about framing.
    #[inline(always)]
    fn note(&mut self, name: &str, value: &[u8]) -> Result<bool, Error> {
        if is_named(name, b"content-length") {
            let length = decimal(value).filter(|length| *length < 1 << 62);
            let length = length.ok_or(Error::Malformed("Content-Length is not a number"))?;
            if self.length.replace(length).is_some() {
                return Err(Error::Malformed("Content-Length appears twice"));
            }
        } else if is_named(name, b"transfer-encoding") {
            if self.chunked || !value.eq_ignore_ascii_case(b"chunked") {
                return Err(Error::Malformed(
                    "the only Transfer-Encoding allowed is chunked",
                ));
            }
            self.chunked = true;
        } else if is_named(name, b"connection") {
            for option in value.split(|byte| *byte == b',').map(<[u8]>::trim_ascii) {
                self.close |= option.eq_ignore_ascii_case(b"close");
                self.keep_alive |= option.eq_ignore_ascii_case(b"keep-alive");
            }
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    fn body(&self) -> Result<Option<Body>, Error> {
        match (self.length, self.chunked) {
            (Some(_), true) => Err(Error::Malformed(
                "both Content-Length and Transfer-Encoding are present",
            )),
            (None, true) if self.is_old => {
                Err(Error::Malformed("HTTP/1.0 has no Transfer-Encoding"))
            }
            (None, true) => Ok(Some(Body::chunked())),
            (length, false) => Ok(length.map(Body::sized)),
        }
    }

    fn keeps_alive(&self) -> bool {
        !self.close && (!self.is_old || self.keep_alive)
    }
}

fn size_of_head(parsed: httparse::Result<usize>, input: &[u8]) -> Result<Option<usize>, Error> {
    match parsed {
        Ok(httparse::Status::Complete(size)) if size <= MAX_HEAD => Ok(Some(size)),
        Ok(httparse::Status::Partial) if input.len() <= MAX_HEAD => Ok(None),
        Ok(_) | Err(httparse::Error::TooManyHeaders) => Err(Error::TooLarge),
        Err(error) => Err(Error::Syntax(error)),
    }
}

/// The authority, if the target is a whole URL, and the path.
fn split_target(target: &str) -> (Option<&str>, &str) {
    let target = &target[..target
        .bytes()
        .position(|byte| byte == b'?')
        .unwrap_or(target.len())];
    if target.starts_with('/') {
        return (None, target);
    }
    let rest = target.split_once("://").map_or(target, |(_, rest)| rest);
    let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    (Some(authority), path)
}
