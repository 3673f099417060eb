//! What a trial and each of its checks come to.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::Serialize;
use spinrpc::ErrorKind;

use crate::doctor::checks::cure_for;
use crate::doctor::devices::{Device, Port};
use crate::output::escape;

/// The checks of one port, or of one peer.
#[derive(Serialize)]
pub struct Trial {
    pub device: Option<String>,
    pub port: Option<u32>,
    /// Whether the device is software, so that the figures say nothing of a NIC.
    pub is_software: bool,
    /// This host's end. A port that cannot be tested has none.
    pub address: Option<String>,
    pub peer: Option<String>,
    pub checks: Vec<Check>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Ok,
    Warning,
    Failed,
    NotTried,
}

#[derive(Debug, Serialize)]
pub struct Check {
    pub check: &'static str,
    pub status: Status,
    pub message: String,
    pub cure: Option<String>,
    /// The numbers in the message, by names that end in their units.
    pub figures: BTreeMap<&'static str, u64>,
}

/// A [`Check`] that has no name yet.
pub struct Verdict(Check);

/// Why a check stopped.
#[derive(Debug)]
pub struct Fault {
    /// `None` if spinrpc gave no error, as when the wrong bytes arrive.
    pub kind: Option<ErrorKind>,
    pub message: String,
}

impl Trial {
    /// A trial without checks, on that port if it is known.
    pub fn on(port: Option<(&Device, &Port)>) -> Self {
        Self {
            device: port.map(|(device, _)| device.name.clone()),
            port: port.map(|(_, port)| port.number),
            is_software: port.is_some_and(|(device, _)| device.is_software),
            address: None,
            peer: None,
            checks: Vec::new(),
        }
    }
}

impl Verdict {
    pub fn new(status: Status, message: impl Into<String>) -> Self {
        let message = message.into();
        Self(Check { check: "", status, message, cure: None, figures: BTreeMap::new() })
    }

    pub fn ok(message: impl Into<String>) -> Self {
        Self::new(Status::Ok, message)
    }

    pub fn not_tried(reason: impl Into<String>) -> Self {
        Self::new(Status::NotTried, reason)
    }

    /// A pass that gives the median and the 99th percentile of `times`, of which there are some.
    pub fn latency(mut times: Vec<Duration>, what: &str) -> Self {
        times.sort();
        let (calls, [p50, p99]) = (times.len(), [50, 99].map(|p| times[times.len() * p / 100]));
        Self::ok(format!("p50 {p50:.1?}, p99 {p99:.1?}, over {calls} {what}"))
            .with("calls", calls as u64)
            .with("p50_ns", p50.as_nanos() as u64)
            .with("p99_ns", p99.as_nanos() as u64)
    }

    /// A pass that gives the rate of calls which each moved `bytes`, and took `times`.
    pub fn rate(times: &[Duration], bytes: usize, remark: &str) -> Self {
        let (calls, kib) = (times.len(), bytes >> 10);
        let rate = (bytes * calls) as f64 / times.iter().sum::<Duration>().as_secs_f64();
        let noun = if calls == 1 { "call" } else { "calls" };
        Self::ok(format!("{:.1} MB/s, over {calls} {noun} of {kib} KiB{remark}", rate / 1e6))
            .with("calls", calls as u64)
            .with("size_bytes", bytes as u64)
            .with("bytes_per_sec", rate as u64)
    }

    pub fn with(mut self, figure: &'static str, value: u64) -> Self {
        self.0.figures.insert(figure, value);
        self
    }

    pub fn with_cure(self, cure: impl Into<String>) -> Self {
        Self(Check { cure: Some(cure.into()), ..self.0 })
    }

    pub fn of(self, check: &'static str) -> Check {
        Check { check, ..self.0 }
    }
}

impl From<Fault> for Verdict {
    fn from(Fault { kind, message }: Fault) -> Self {
        // A `max_message_size` that either side has chosen is no fault.
        if kind == Some(ErrorKind::TooLarge) {
            return Self::not_tried(message);
        }
        let cure = kind.and_then(cure_for).map(String::from);
        Self(Check { cure, ..Self::new(Status::Failed, message).0 })
    }
}

impl Fault {
    pub fn new(message: impl Into<String>) -> Self {
        Self { kind: None, message: message.into() }
    }
}

impl From<spinrpc::Error> for Fault {
    fn from(error: spinrpc::Error) -> Self {
        Self { kind: Some(error.kind()), message: error.to_string() }
    }
}

pub trait Context<T> {
    /// Puts the step that failed before the cause.
    fn during(self, step: impl fmt::Display) -> Result<T, Fault>;
}

impl<T, E: Into<Fault>> Context<T> for Result<T, E> {
    fn during(self, step: impl fmt::Display) -> Result<T, Fault> {
        self.map_err(|error| {
            let Fault { kind, message } = error.into();
            Fault { kind, message: format!("{step}: {message}") }
        })
    }
}

impl fmt::Display for Trial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Test")?;
        if let Some((device, port)) = self.device.as_ref().zip(self.port) {
            write!(f, " of {device} port {port}")?;
        }
        match (&self.address, &self.peer) {
            (Some(address), Some(peer)) => write!(f, " from {address} against {peer}")?,
            (Some(address), None) => write!(f, " at {address}, against a server in this process")?,
            (None, Some(peer)) => write!(f, " against {peer}")?,
            (None, None) => {}
        }
        if self.is_software && self.address.is_some() {
            f.write_str(
                "\n  This is a software device: its times and rates say nothing of a NIC.",
            )?;
        }
        for Check { check, status, message, cure, .. } in &self.checks {
            let status = match status {
                Status::Ok => "ok",
                Status::Warning => "warning",
                Status::Failed => "FAILED",
                Status::NotTried => "not tried",
            };
            // A message may quote the peer, which must not add lines to the report.
            write!(f, "\n  {status:<11}{check:<16}{}", escape(message))?;
            if let Some(cure) = cure {
                write!(f, "\n  {:<11}cure: {cure}", "")?;
            }
        }
        Ok(())
    }
}
