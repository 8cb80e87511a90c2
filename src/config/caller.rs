use std::collections::HashSet;

use super::Purpose;
use super::pattern::Allow;
use super::reader::Table;
use super::secret::{Named, Secret};
use super::upstream::read_name;

pub struct Caller {
    pub name: String,
    /// Absent if it is not set, where that is no error.
    pub token: Option<Secret>,
    pub allow: Allow,
}

impl Caller {
    /// The name under which requests without a token appear.
    pub const ANONYMOUS: &str = "(anonymous)";
}

/// Whether requests without a token are admitted, and the callers.
pub(super) fn read_all(root: &mut Table<'_>) -> (bool, Vec<Caller>) {
    let (mut names, mut tokens, mut declared) = (HashSet::new(), HashSet::new(), false);
    let callers = root.list("caller", |field| {
        declared = true;
        field.table(|table| read(table, &mut names, &mut tokens))
    });
    let anonymous = root.section("auth", |table| {
        let mut anonymous = false;
        table.set(&mut anonymous, "anonymous", |field| field.boolean());
        anonymous |= !declared && table.document().purpose == Purpose::Stdio;
        if !anonymous && !declared {
            let text = "nobody could call this proxy; add a [[caller]], or set `anonymous = true` \
                        under [auth] to admit everyone";
            table.missing("anonymous", text);
        }
        anonymous
    });
    (anonymous, callers.unwrap_or_default())
}

fn read(
    table: &mut Table<'_>,
    names: &mut HashSet<String>,
    tokens: &mut HashSet<String>,
) -> Option<Caller> {
    let name = read_name(table, names);
    let mut allow = Allow::default();
    table.set(&mut allow, "allow", Allow::read);

    let Some(named) = Named::read(table, "token_env", "token_file") else {
        table.missing(
            "token_env",
            "is missing; name the variable that holds this caller's token",
        );
        return None;
    };
    let token = named.essential();
    if (token.as_ref()).is_some_and(|token| !tokens.insert(token.expose().to_owned())) {
        named
            .field
            .error("another caller has the same token; give each its own");
    }
    Some(Caller {
        name: name?,
        token,
        allow,
    })
}
