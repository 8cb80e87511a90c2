//! A rule's `when`, which is CEL.

use cel::Program;

use super::reader::Field;

pub struct Condition {
    pub program: Program,
    /// Those that it uses, each under the name by which it does.
    pub variables: Vec<(&'static str, Variable)>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Variable {
    Arguments,
    Claims,
    Annotations,
    Caller,
    Upstream,
    Name,
}

impl Condition {
    pub(super) fn read(field: &Field<'_>) -> Option<Self> {
        let text = field.text()?;
        let program = field.accept(Program::compile(&text).map_err(|faults| {
            let first = faults.errors.first().map(|fault| fault.msg.as_str());
            format!(
                "is not valid CEL: {}",
                first.unwrap_or_default().escape_debug()
            )
        }))?;
        let (references, compact) = (program.references(), text.replace(char::is_whitespace, ""));
        for name in references.variables() {
            // A macro such as `exists(item, …)` declares a variable of its own.
            let is_declared =
                name.starts_with(['@', '_']) || compact.contains(&format!("({name},"));
            if !is_declared
                && !TYPES.contains(&name)
                && VARIABLES.iter().all(|(known, _)| *known != name)
            {
                let known = VARIABLES.map(|(known, _)| known).join(", ");
                field.error(format_args!(
                    "uses `{name}`, which does not exist; there are {known}"
                ));
            }
        }
        let variables = VARIABLES
            .into_iter()
            .filter(|(name, _)| references.has_variable(name))
            .collect();
        Some(Self { program, variables })
    }

    pub fn reads(&self, variable: Variable) -> bool {
        self.variables.iter().any(|(_, used)| *used == variable)
    }
}

const VARIABLES: [(&str, Variable); 7] = [
    ("arguments", Variable::Arguments),
    ("args", Variable::Arguments),
    ("claims", Variable::Claims),
    ("annotations", Variable::Annotations),
    ("caller", Variable::Caller),
    ("upstream", Variable::Upstream),
    ("name", Variable::Name),
];
const TYPES: [&str; 11] = [
    "bool",
    "bytes",
    "double",
    "int",
    "list",
    "map",
    "null_type",
    "optional",
    "string",
    "type",
    "uint",
];
