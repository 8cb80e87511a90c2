//! What to ask, and what the answer must be.

use anyhow::{Context, Result};
use serde_json::value::RawValue;

use super::answer::Expected;
use crate::payload::{self, Shape};

/// A series of requests. Those for the [mock](crate::mock)'s tools take the prefix that a proxy
/// gives their names.
pub(crate) struct Workload {
    pub(super) method: &'static str,
    /// Called in turn.
    tools: Vec<String>,
    arguments: Template,
    pub(super) wants_progress: bool,
    pub(super) expected: Expected,
}

impl Workload {
    /// Every call has a message of its own, so an answer meant for another call shows.
    pub(crate) fn echo(prefix: &str) -> Self {
        Self::call(
            format!("{prefix}echo"),
            r#"{"message":"call {id}"}"#,
            Expected::Text(Template::new("call {id}")),
        )
    }

    pub(crate) fn blob(prefix: &str, size: usize, shape: Shape) -> Self {
        let pointer = match shape {
            Shape::Text => "/content/0/text",
            Shape::Objects => "/structuredContent/items",
        };
        let json = shape.generate(size);
        Self::call(
            format!("{prefix}blob"),
            &serde_json::json!({"size": size, "shape": shape}).to_string(),
            Expected::Payload { pointer, json },
        )
    }

    /// Sends `size` bytes of arguments, which must reach the server unchanged.
    pub(crate) fn digest(prefix: &str, size: usize, shape: Shape) -> Self {
        let arguments = format!(r#"{{"data":{}}}"#, shape.generate(size));
        let expected = Template::new(&payload::digest(arguments.as_bytes()));
        Self::call(
            format!("{prefix}digest"),
            &arguments,
            Expected::Text(expected),
        )
    }

    /// A stream that reports progress at once, and then is quiet for `ms` milliseconds.
    pub(crate) fn wait(prefix: &str, ms: u128) -> Self {
        Self {
            wants_progress: true,
            ..Self::call(
                format!("{prefix}wait"),
                &format!(r#"{{"ms":{ms}}}"#),
                Expected::Text(Template::new(&format!("Waited {ms} ms."))),
            )
        }
    }

    /// Any tool of any server. Both `arguments` and `mention` are [`Template`]s.
    pub(crate) fn custom(tool: &str, arguments: &str, mention: Option<&str>) -> Result<Self> {
        serde_json::from_str::<&RawValue>(&Template::new(arguments).fill(0))
            .context("the arguments are not JSON")?;
        let expected = mention.map_or(Expected::Success, |text| {
            Expected::Mention(Template::new(text))
        });
        Ok(Self::call(tool.to_owned(), arguments, expected))
    }

    /// `tools/list`, which must always bring this JSON array.
    pub(crate) fn list(tools: String) -> Self {
        Self {
            method: "tools/list",
            tools: Vec::new(),
            arguments: Template::new(""),
            wants_progress: false,
            expected: Expected::Payload {
                pointer: "/tools",
                json: tools,
            },
        }
    }

    /// Makes the same call to each of `tools` in turn.
    pub(crate) fn spread_over(self, tools: Vec<String>) -> Self {
        Self { tools, ..self }
    }

    pub(super) fn tool(&self, id: u64) -> Option<&str> {
        let turn = (id as usize).checked_rem(self.tools.len())?;
        Some(&self.tools[turn])
    }

    pub(super) fn arguments(&self, id: u64) -> String {
        self.arguments.fill(id)
    }

    fn call(tool: String, arguments: &str, expected: Expected) -> Self {
        Self {
            method: "tools/call",
            tools: vec![tool],
            arguments: Template::new(arguments),
            wants_progress: false,
            expected,
        }
    }
}

/// Text in which `{id}` stands for the id of the request.
pub(super) struct Template(Vec<String>);

impl Template {
    pub(super) fn new(text: &str) -> Self {
        Self(text.split("{id}").map(str::to_owned).collect())
    }

    pub(super) fn fill(&self, id: u64) -> String {
        self.0.join(&id.to_string())
    }
}
