//! What a confined child may touch, and the check that this holds nothing of weir's or of others'.

use std::path::{self, Component, Path, PathBuf};
use std::{env, fs};

use super::reader::{Document, Field, Place, Table};
use super::server::Server;
use super::transport::Program;

#[derive(Clone, PartialEq)]
pub struct Sandbox {
    /// The system's runtime, the program's own, and what the file adds.
    pub read_only: Vec<PathBuf>,
    pub state_dir: Option<PathBuf>,
    /// Whether the file says where the child runs.
    pub has_cwd: bool,
}

pub struct Grant {
    place: Place,
    path: PathBuf,
    is_writable: bool,
    /// The file names it, where others come with the system or the program.
    is_explicit: bool,
}

impl Sandbox {
    pub(super) fn read(table: &mut Table<'_>, program: &Program) -> Option<Self> {
        let (paths, state_dir) = (table.get("read_only_paths"), table.get("state_dir"));
        let Some(switch) = table
            .get("sandbox")
            .filter(|field| field.boolean() == Some(true))
        else {
            (paths.iter().chain(&state_dir))
                .for_each(|field| field.error("needs `sandbox = true`"));
            return None;
        };
        let grant = |field: &Field<'_>, path: &Path, is_writable, is_explicit| {
            let (place, path) = (field.place(), real(path));
            field.document.grants.borrow_mut().push(Grant {
                place,
                path: path.clone(),
                is_writable,
                is_explicit,
            });
            path
        };
        let runtime = RUNTIME
            .iter()
            .map(PathBuf::from)
            .chain(installation(program));
        let mut read_only: Vec<_> = (runtime.filter(|path| path.exists()))
            .map(|path| grant(&switch, &path, false, false))
            .collect();
        let explicit = |field: &Field<'_>| {
            let path = Some(field.path()?).filter(|path| path.exists());
            Some(grant(
                field,
                &field.require(path, "does not exist")?,
                false,
                true,
            ))
        };
        read_only.extend(
            paths
                .and_then(|paths| paths.list(explicit))
                .into_iter()
                .flatten(),
        );
        Some(Self {
            read_only,
            state_dir: state_dir.and_then(|field| Some(grant(&field, &field.path()?, true, true))),
            has_cwd: table.get("cwd").is_some(),
        })
    }
}

/// Reports each grant that would defeat a sandbox.
pub(super) fn check(document: &Document<'_>, server: &Server) {
    let grants = document.grants.take();
    if grants.is_empty() {
        return;
    }
    let own = (document.secret_files.take().into_iter())
        .chain([document.resolve(".env")])
        .chain(server.state_dir.clone());
    let (own, temporary): (Vec<_>, _) = (
        own.map(|path| real(&path)).collect(),
        real(&env::temp_dir()),
    );
    let home = env::home_dir().map(|home| real(&home));
    for (index, grant) in grants.iter().enumerate() {
        let path = &grant.path;
        let overlaps = |other: &Path| path.starts_with(other) || other.starts_with(path);
        let clashes = |(other_index, other): (usize, &Grant)| {
            other_index != index
                && overlaps(&other.path)
                && (other.is_writable && grant.is_explicit
                    || grant.is_writable && !other.is_explicit)
        };
        let fault = if let Some(own) = own.iter().find(|own| overlaps(own)) {
            format!("weir's own {}", own.display())
        } else if exposes_home(path, home.as_deref(), grant.is_explicit) {
            "a home directory".to_owned()
        } else if temporary.starts_with(path) {
            "the temporary directories of other children".to_owned()
        } else if grant.is_explicit && (overlaps(Path::new("/proc")) || overlaps(Path::new("/dev")))
        {
            "other processes".to_owned()
        } else if let Some((_, other)) = grants.iter().enumerate().find(|other| clashes(*other)) {
            format!("{}, which a child has or runs from", other.path.display())
        } else {
            continue;
        };
        let advice = if grant.is_explicit {
            "grant less"
        } else {
            "move one of them"
        };
        document.error(
            &grant.place,
            format_args!("{} overlaps {fault}; {advice}", path.display()),
        );
    }
}

/// Whether it holds a home directory or, if `with_hidden`, lies in one of the hidden entries there,
/// where keys and other programs' secrets are.
fn exposes_home(path: &Path, own_home: Option<&Path>, with_hidden: bool) -> bool {
    let user = path
        .strip_prefix("/home")
        .ok()
        .and_then(|rest| rest.components().next());
    let homes = [
        Some("/root".into()),
        Some("/home".into()),
        user.map(|user| Path::new("/home").join(user)),
        own_home.map(Path::to_owned),
    ];
    let is_hidden = |part: Component<'_>| part.as_os_str().as_encoded_bytes().starts_with(b".");
    homes.into_iter().flatten().any(|home| {
        let first = path
            .strip_prefix(&home)
            .ok()
            .and_then(|rest| rest.components().next());
        home.starts_with(path) || (with_hidden && first.is_some_and(is_hidden))
    })
}

/// The program, and if it is in a `bin`, what was installed with it: `npx` needs `node` and `npm`.
fn installation(program: &Program) -> Vec<PathBuf> {
    let directories = program
        .env
        .get("PATH")
        .into_iter()
        .flat_map(env::split_paths);
    let mut candidates = directories.map(|directory| directory.join(&program.command));
    let found = match program.command.is_absolute() {
        true => Some(program.command.clone()),
        false => candidates.find(|path| path.is_file()),
    };
    let prefix = (found.as_deref().and_then(Path::parent))
        .filter(|bin| bin.ends_with("bin"))
        .and_then(Path::parent);
    let beside = prefix
        .into_iter()
        .flat_map(|prefix| ["bin", "lib", "libexec", "pyvenv.cfg"].map(|name| prefix.join(name)));
    beside.chain(found.clone()).collect()
}

/// The path without links, as far as it exists.
fn real(path: &Path) -> PathBuf {
    let path = path::absolute(path).unwrap_or_else(|_| path.to_owned());
    path.components().fold(PathBuf::new(), |mut real, part| {
        match part {
            Component::ParentDir => _ = real.pop(),
            _ => real.push(part),
        }
        fs::canonicalize(&real).unwrap_or(real)
    })
}

/// Not all of `/etc` or `/usr/local`, where weir's own config often is.
const RUNTIME: [&str; 32] = [
    "/bin",
    "/lib",
    "/lib64",
    "/sbin",
    "/usr/bin",
    "/usr/lib",
    "/usr/lib64",
    "/usr/libexec",
    "/usr/sbin",
    "/usr/share",
    "/usr/local/bin",
    "/usr/local/lib",
    "/usr/local/share",
    "/etc/gai.conf",
    "/etc/group",
    "/etc/host.conf",
    "/etc/hosts",
    "/etc/ld.so.cache",
    "/etc/localtime",
    "/etc/mime.types",
    "/etc/nsswitch.conf",
    "/etc/os-release",
    "/etc/passwd",
    "/etc/pki/ca-trust",
    "/etc/pki/tls/certs",
    "/etc/resolv.conf",
    "/etc/ssl/certs",
    "/etc/ssl/openssl.cnf",
    "/proc/cpuinfo",
    "/proc/meminfo",
    "/sys/devices/system/cpu",
    "/sys/fs/cgroup",
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_home_and_its_hidden_entries_are_exposed_but_not_a_project_in_it() {
        for (path, expected) in [
            ("/", true),
            ("/home", true),
            ("/home/ann", true),
            ("/home/ann/.ssh/id", true),
            ("/root/.aws", true),
            ("/var", true),
            ("/home/ann/project/.git", false),
            ("/var/lib/other", false),
        ] {
            assert_eq!(
                exposes_home(Path::new(path), Some(Path::new("/var/lib/weir")), true),
                expected,
                "{path}"
            );
        }
    }
}
