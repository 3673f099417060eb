//! All that `doctor` prints, as text and as JSON.

use std::fmt;
use std::path::Path;

use serde::Serialize;

use super::checks::{Finding, Level};
use super::devices::Device;
use super::read;
use super::trial::{Status, Trial};
use crate::Outcome;
use crate::output::escape;

#[derive(Serialize)]
pub struct Report {
    pub versions: Versions,
    pub devices: Vec<Device>,
    pub findings: Vec<Finding>,
    /// There are none without `--test`.
    pub tests: Vec<Trial>,
}

#[derive(Serialize)]
pub struct Versions {
    spinrpc: &'static str,
    kernel: Option<String>,
    architecture: &'static str,
}

impl Versions {
    pub fn survey(root: &Path) -> Self {
        Self {
            spinrpc: env!("CARGO_PKG_VERSION"),
            kernel: read(root.join("proc/sys/kernel/osrelease")),
            architecture: std::env::consts::ARCH,
        }
    }
}

impl Report {
    /// Fails if a check of `--test` has failed, or the host has a problem.
    pub fn verdict(&self) -> Outcome {
        let checks = self.tests.iter().flat_map(|trial| &trial.checks);
        let failed: Vec<_> = checks.filter(|check| check.status == Status::Failed).collect();
        if let Some(first) = failed.first() {
            let (count, name, message) = (failed.len(), first.check, escape(&first.message));
            return Err(format!("checks that failed: {count}; {name}: {message}").into());
        }
        match self.findings.iter().filter(|finding| finding.level == Level::Problem).count() {
            0 => Ok(()),
            count => Err(format!("problems that stand in the way of RDMA: {count}").into()),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Versions { spinrpc, kernel, architecture } = &self.versions;
        let kernel = kernel.as_deref().unwrap_or("of an unknown version");
        let mut sections = vec![format!("spinrpc {spinrpc} on Linux {kernel}, {architecture}")];
        sections.extend(self.devices.iter().map(Device::to_string));
        sections.push(self.findings.iter().map(|finding| format!("{finding}\n")).collect());
        sections.extend(self.tests.iter().map(Trial::to_string));
        for device in self.devices.iter().filter(|device| !device.paths.is_empty()) {
            let paths: String = device.paths.iter().map(|path| format!("  {path}\n")).collect();
            sections.push(format!("Paths taken on {}\n{paths}", device.name));
        }
        let escaped = |section: &String| section.lines().map(escape).collect::<Vec<_>>().join("\n");
        f.write_str(&sections.iter().map(escaped).collect::<Vec<_>>().join("\n\n"))
    }
}
