//! Checks arguments against a tool's `inputSchema`.

use jsonschema::{PatternOptions, ValidationError, Validator};
use serde_json::Value;

use super::Definition;
use crate::wire::json;
use crate::wire::tree::Node;

pub enum Compiled {
    Missing,
    Unusable,
    Ready(Validator),
}

/// The error tells a model what to put right, and holds no value of the arguments.
pub fn check(
    definition: Definition<'_>,
    arguments: &Node<'_>,
    may_lack_schema: bool,
) -> Result<(), String> {
    let validator =
        match &**definition
            .memo
            .schema
            .get_or_init(|| Box::new(compile(definition.as_str())))
        {
            Compiled::Ready(validator) => validator,
            Compiled::Missing if may_lack_schema => return Ok(()),
            Compiled::Missing => {
                return Err("The tool has no inputSchema to check its arguments against".into());
            }
            Compiled::Unusable => return Err(
                "The tool's inputSchema is not valid, is too large, or refers to another document"
                    .into(),
            ),
        };
    let value = arguments.to_value();
    if validator.is_valid(&value) {
        return Ok(());
    }
    let faults: Vec<_> = validator
        .iter_errors(&value)
        .take(MAX_FAULTS)
        .map(|error| describe(&error))
        .collect();
    Err(format!(
        "The arguments do not fit the tool's inputSchema: {}",
        faults.join("; ")
    ))
}

fn compile(definition: &str) -> Compiled {
    let Some(schema) = json::get(definition, &["inputSchema"]).filter(|schema| *schema != "null")
    else {
        return Compiled::Missing;
    };
    // Schemas that are generated from zod have look-aheads, which need an engine that backtracks.
    let options = jsonschema::options()
        .offline()
        .with_pattern_options(PatternOptions::fancy_regex().backtrack_limit(MAX_BACKTRACKS));
    let validator = Node::parse(schema)
        .ok()
        .and_then(|schema| options.build(&schema.to_value()).ok());
    validator.map_or(Compiled::Unusable, Compiled::Ready)
}

fn describe(error: &ValidationError<'_>) -> String {
    let found = match &**error.instance() {
        Value::Null => "null",
        Value::Bool(_) => "a boolean",
        Value::Number(_) => "a number",
        Value::String(_) => "a string",
        Value::Array(_) => "an array",
        Value::Object(_) => "an object",
    };
    let path = Some(error.instance_path().as_str())
        .filter(|path| !path.is_empty())
        .unwrap_or("/");
    let text = format!("at {path}, found {found}: {}", error.masked_with("it"));
    text[..text.floor_char_boundary(MAX_TEXT)].to_owned()
}

const MAX_FAULTS: usize = 5;
const MAX_TEXT: usize = 400;
const MAX_BACKTRACKS: usize = 100_000;
