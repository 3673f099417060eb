//! Which of the verbs fabric's preferred ways a device took, as this process's connections found.

use std::fmt;

use serde::Serialize;
use spinrpc::__private::{DeviceReport, device_reports};

use super::devices::Device;

#[derive(Serialize)]
pub struct PathTaken {
    pub name: &'static str,
    pub taken: bool,
    /// What the way gives, or else why it was not taken and what happens instead.
    pub detail: String,
}

/// The numbers by which a device names its maker and its kind.
#[derive(Serialize)]
pub struct Model {
    pub vendor: u32,
    pub part: u32,
}

/// Adds to each device that has had a connection what the fabric found out about it.
pub fn record(devices: &mut [Device]) {
    for DeviceReport { name, firmware, model: (vendor, part), paths } in device_reports() {
        let Some(device) = devices.iter_mut().find(|device| device.name == name) else { continue };
        let path = |(name, outcome): (_, Result<_, _>)| PathTaken {
            name,
            taken: outcome.is_ok(),
            detail: outcome.unwrap_or_else(|why| why),
        };
        if !firmware.is_empty() {
            device.firmware = Some(firmware);
        }
        device.model = Some(Model { vendor, part });
        device.paths = paths.into_iter().map(path).collect();
    }
}

/// Whether the two ends' MTUs were equal on that device, or on any if none is named. It is `None` if
/// no connection has compared them.
pub fn equal_mtus(device: Option<&str>) -> Option<Result<String, String>> {
    let reports = device_reports().into_iter();
    reports
        .filter(|report| device.is_none_or(|name| name == report.name))
        .find_map(|mut report| report.paths.remove("equal MTUs"))
}

impl fmt::Display for PathTaken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:<5}{}: {}", if self.taken { "yes" } else { "no" }, self.name, self.detail)
    }
}
