//! What another process costs, by the kernel's accounts.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::unistd::Pid;

use crate::units::KIB;

/// A process and the descendants that it had when it was found, such as nginx and its worker.
pub(crate) struct ProcessTree(Vec<Pid>);

impl ProcessTree {
    pub(crate) fn find(root: Pid) -> Result<Self> {
        Stat::read(root)?;
        let parents: Vec<(Pid, Pid)> = fs::read_dir("/proc")?
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
            .map(Pid::from_raw)
            .filter_map(|pid| Some((pid, Stat::read(pid).ok()?.parent)))
            .collect();

        let (mut members, mut unvisited) = (Vec::new(), vec![root]);
        while let Some(member) = unvisited.pop() {
            members.push(member);
            let children = parents.iter().filter(|(_, parent)| *parent == member);
            unvisited.extend(children.map(|(child, _)| child));
        }
        Ok(Self(members))
    }

    pub(crate) fn descendants(&self) -> usize {
        self.0.len() - 1
    }

    pub(crate) fn keep_root(&mut self) {
        self.0.truncate(1);
    }

    pub(crate) fn cpu(&self) -> Result<CpuTime> {
        let mut cpu = CpuTime::default();
        for &pid in &self.0 {
            let stat = Stat::read(pid)?;
            cpu.total += Duration::from(nix::time::clock_getcpuclockid(pid)?.now()?);
            cpu.user_ticks += stat.user_ticks;
            cpu.kernel_ticks += stat.kernel_ticks;
        }
        Ok(cpu)
    }

    /// The bytes that are resident now.
    pub(crate) fn resident(&self) -> Result<u64> {
        self.memory("VmRSS:")
    }

    /// The most bytes that have been resident since the processes started.
    pub(crate) fn peak_resident(&self) -> Result<u64> {
        self.memory("VmHWM:")
    }

    fn memory(&self, key: &str) -> Result<u64> {
        let bytes = |pid| {
            let status = read(pid, "status")?;
            let kib = (status.lines().find_map(|line| line.strip_prefix(key)))
                .and_then(|value| value.split_whitespace().next()?.parse::<u64>().ok())
                .with_context(|| format!("process {pid} has ended"))?;
            Ok(kib * KIB as u64)
        };
        self.0.iter().copied().map(bytes).sum()
    }
}

/// The total comes from the process's CPU clock, which counts nanoseconds. The kernel only samples
/// which mode a process is in, so the ticks serve to split that total and for nothing else.
#[derive(Clone, Copy, Default)]
pub(crate) struct CpuTime {
    pub(crate) total: Duration,
    user_ticks: u64,
    kernel_ticks: u64,
}

impl CpuTime {
    pub(crate) fn since(self, earlier: Self) -> Self {
        Self {
            total: self.total.saturating_sub(earlier.total),
            user_ticks: self.user_ticks.saturating_sub(earlier.user_ticks),
            kernel_ticks: self.kernel_ticks.saturating_sub(earlier.kernel_ticks),
        }
    }

    pub(crate) fn user(self) -> Duration {
        let ticks = (self.user_ticks + self.kernel_ticks).max(1);
        self.total.mul_f64(self.user_ticks as f64 / ticks as f64)
    }

    pub(crate) fn kernel(self) -> Duration {
        self.total.saturating_sub(self.user())
    }
}

/// Fields 4, 14 and 15 of proc_pid_stat(5).
#[derive(Debug, PartialEq)]
struct Stat {
    parent: Pid,
    user_ticks: u64,
    kernel_ticks: u64,
}

impl Stat {
    fn read(pid: Pid) -> Result<Self> {
        Self::parse(&read(pid, "stat")?).with_context(|| format!("malformed /proc/{pid}/stat"))
    }

    fn parse(line: &str) -> Option<Self> {
        // The second field is a name in brackets, which may hold spaces and brackets itself.
        let mut fields = line.rsplit_once(')')?.1.split_whitespace();
        Some(Self {
            parent: Pid::from_raw(fields.nth(1)?.parse().ok()?),
            user_ticks: fields.nth(9)?.parse().ok()?,
            kernel_ticks: fields.next()?.parse().ok()?,
        })
    }
}

fn read(pid: Pid, file: &str) -> Result<String> {
    fs::read_to_string(format!("/proc/{pid}/{file}"))
        .with_context(|| format!("cannot inspect process {pid}"))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn stat_survives_an_awkward_name() {
        let line = "9 (a) b (c) S 7 9 9 0 -1 4194304 100 0 0 0 31 42 5 6 20 0 1 0";
        let expected = Stat {
            parent: Pid::from_raw(7),
            user_ticks: 31,
            kernel_ticks: 42,
        };
        assert_eq!(Stat::parse(line), Some(expected));
    }

    #[test]
    fn ticks_split_the_precise_total() {
        let at = |ms, user_ticks, kernel_ticks| CpuTime {
            total: Duration::from_millis(ms),
            user_ticks,
            kernel_ticks,
        };
        let spent = at(1500, 60, 80).since(at(500, 40, 20));
        assert_eq!(spent.user(), Duration::from_millis(250));
        assert_eq!(spent.kernel(), Duration::from_millis(750));
    }

    #[test]
    fn a_tree_includes_children() {
        let mut child = Command::new("sleep").arg("60").spawn().unwrap();
        let tree = ProcessTree::find(Pid::this());
        child.kill().unwrap();
        child.wait().unwrap();
        assert!(tree.unwrap().0.contains(&Pid::from_raw(child.id() as i32)));
    }
}
