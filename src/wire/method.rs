//! The method table: every request that weir serves, and the capability that promises it.

use super::revision::Era;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Method {
    Initialize,
    Ping,
    Discover,
    List(Kind),
    CallTool,
    GetPrompt,
    ReadResource,
    Complete,
}

impl Method {
    const ALL: [Self; 11] = [
        Self::CallTool,
        Self::ReadResource,
        Self::GetPrompt,
        Self::Complete,
        Self::List(Kind::Tool),
        Self::List(Kind::Prompt),
        Self::List(Kind::Resource),
        Self::List(Kind::Template),
        Self::Initialize,
        Self::Ping,
        Self::Discover,
    ];

    pub fn parse(name: &str, era: Era) -> Option<Self> {
        let method = Self::ALL.into_iter().find(|method| method.name() == name)?;
        match (method, era) {
            (Self::Initialize | Self::Ping, Era::Modern) | (Self::Discover, Era::Legacy) => None,
            _ => Some(method),
        }
    }

    /// weir's `capabilities` object.
    pub fn capabilities() -> serde_json::Map<String, serde_json::Value> {
        let names = Self::ALL.into_iter().filter_map(Self::capability);
        names
            .map(|name| (name.into(), serde_json::json!({})))
            .collect()
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Initialize => "initialize",
            Self::Ping => "ping",
            Self::Discover => "server/discover",
            Self::List(Kind::Tool) => "tools/list",
            Self::List(Kind::Prompt) => "prompts/list",
            Self::List(Kind::Resource) => "resources/list",
            Self::List(Kind::Template) => "resources/templates/list",
            Self::CallTool => "tools/call",
            Self::GetPrompt => "prompts/get",
            Self::ReadResource => "resources/read",
            Self::Complete => "completion/complete",
        }
    }

    pub fn capability(self) -> Option<&'static str> {
        match self {
            Self::Initialize | Self::Ping | Self::Discover => None,
            Self::List(Kind::Tool) | Self::CallTool => Some("tools"),
            Self::List(Kind::Prompt) | Self::GetPrompt => Some("prompts"),
            Self::List(Kind::Resource | Kind::Template) | Self::ReadResource => Some("resources"),
            Self::Complete => Some("completions"),
        }
    }
}

/// What a server can list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Tool,
    Prompt,
    Resource,
    Template,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Tool, Self::Prompt, Self::Resource, Self::Template];

    /// The member of a list result that holds the entries.
    pub fn list_key(self) -> &'static str {
        match self {
            Self::Tool => "tools",
            Self::Prompt => "prompts",
            Self::Resource => "resources",
            Self::Template => "resourceTemplates",
        }
    }

    /// The member of an entry that identifies it.
    pub fn name_key(self) -> &'static str {
        match self {
            Self::Tool | Self::Prompt => "name",
            Self::Resource => "uri",
            Self::Template => "uriTemplate",
        }
    }

    pub fn is_uri(self) -> bool {
        matches!(self, Self::Resource | Self::Template)
    }
}
