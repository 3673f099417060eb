//! From facts to findings, each with its cure.

use std::fmt;
use std::net::IpAddr;
use std::path::Path;

use rustix::fs::{Access, access};
use serde::Serialize;
use spinrpc::{ErrorKind, Settings};

use super::devices::{Device, Port, ports};
use super::entries;
use super::limits::{Limits, connections_within, locked_bytes};
use super::trial::Fault;
use crate::cores::Cores;

const SOFT_ROCE: &str =
    "load the NIC's driver. To try RDMA without one, add Soft-RoCE to an interface:
  sudo apt install rdma-core ibverbs-providers
  sudo modprobe rdma_rxe
  sudo rdma link add rxe0 type rxe netdev INTERFACE
tcp:// and shm:// work without a device.";

pub const RAISE_MEMLOCK: &str = "raise it with `ulimit -l unlimited` (`memlock` in /etc/security/limits.conf), LimitMEMLOCK=infinity in a \
systemd unit, or `--ulimit memlock=-1` for a container. Lent memory counts too";

const NEEDS_GID: &str = "give the device's interface an address (`ip address add`), and use that one. In a container, \
use the host's network, or an SR-IOV or macvlan interface of the device: a veth address has no GID";

const NEEDS_IP: &str = "give the device's interface an address (`ip address add`). On InfiniBand that is an IPoIB \
interface, which `sudo modprobe ib_ipoib` makes";

const ROCE_V1: &str =
    "RoCE v1 crosses no router, and the peers must use it too; turn RoCE v2 on if the NIC has it";

const NEEDS_VERBS: &str =
    "install the command with `--features verbs`, or `--features verbs-dlopen`";

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// It works, but slowly or not at the scale that was asked for.
    Warning,
    Problem,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub level: Level,
    pub message: String,
    pub cure: Option<String>,
}

fn ok(check: &'static str, message: impl Into<String>) -> Finding {
    Finding { check, level: Level::Ok, message: message.into(), cure: None }
}

fn warning(check: &'static str, message: impl Into<String>, cure: impl Into<String>) -> Finding {
    Finding { level: Level::Warning, cure: Some(cure.into()), ..ok(check, message) }
}

fn problem(check: &'static str, message: impl Into<String>, cure: impl Into<String>) -> Finding {
    Finding { level: Level::Problem, ..warning(check, message, cure) }
}

fn port_name(device: &Device, port: &Port) -> String {
    format!("{} port {}", device.name, port.number)
}

pub fn devices(root: &Path, devices: &[Device]) -> Vec<Finding> {
    if devices.is_empty() {
        return vec![problem("device", "this host has no RDMA device", SOFT_ROCE)];
    }
    let mut findings: Vec<_> = ports(devices)
        .map(|(device, found)| port(&port_name(device, found), device, found))
        .collect();
    // A host may well have a port that it does not use.
    if findings.iter().any(|finding| finding.level != Level::Problem) {
        for finding in findings.iter_mut().filter(|finding| finding.level == Level::Problem) {
            finding.level = Level::Warning;
        }
    }
    findings.push(files(root));
    findings
}

fn port(name: &str, device: &Device, port: &Port) -> Finding {
    let interface = port.interface.as_deref().unwrap_or("INTERFACE");
    if !port.is_active() {
        let cure = if port.is_roce || device.is_iwarp {
            format!("check the cable, and run `sudo ip link set {interface} up`")
        } else {
            "check the cable, and that a subnet manager such as `opensm` runs".into()
        };
        problem("port", format!("{name} is {}", port.state), cure)
    } else if port.is_roce && port.usable_address().is_none() {
        problem("gid", format!("{name} has no RoCE v2 GID for a routable address"), NEEDS_GID)
    } else if port.is_roce && port.roce_v2_addresses().next().is_none() {
        warning("gid", format!("{name} is active, but has only RoCE v1 GIDs"), ROCE_V1)
    } else if let Some(mtu @ ..4096) = port.mtu {
        let cure = format!(
            "for large transfers, run `sudo ip link set {interface} mtu 4200`. All hosts need the same MTU, so do that on every one, and on the switches, or on none"
        );
        warning("port", format!("{name} is active, with packets of only {mtu} bytes"), cure)
    } else {
        ok("port", format!("{name} is active"))
    }
}

/// Why a port has no address to test at, and the cure.
pub fn why_untestable(device: &Device, found: &Port) -> (String, String) {
    let finding = port("the port", device, found);
    match finding.cure {
        Some(cure) if finding.level == Level::Problem => (finding.message, cure),
        _ if device.is_iwarp && found.interface.is_none() => (
            "the port's interface was not found; `rdma link` names it".into(),
            "run `spinrpc serve` at that interface's address, and give that to `--test`".into(),
        ),
        _ => {
            let cure = if found.is_roce { NEEDS_GID } else { NEEDS_IP };
            ("the port has no IP address in this network namespace".into(), cure.into())
        }
    }
}

fn files(root: &Path) -> Finding {
    let (files, check) = (entries(root.join("dev/infiniband")), "files");
    for (prefix, module) in [("rdma_cm", "rdma_ucm"), ("uverbs", "ib_uverbs")] {
        let named: Vec<_> = files.iter().filter(|(name, _)| name.starts_with(prefix)).collect();
        if named.is_empty() {
            let cure = format!(
                "run `sudo modprobe {module}`; start a container with `--device /dev/infiniband`"
            );
            return problem(check, format!("/dev/infiniband has no {prefix}"), cure);
        }
        if named.iter().all(|(_, path)| access(path, Access::READ_OK | Access::WRITE_OK).is_err()) {
            let cure = "install `rdma-core` for its udev rules, or run `sudo chmod 666 /dev/infiniband/{rdma_cm,uverbs*}`";
            let message = format!("this user cannot open /dev/infiniband/{}", named[0].0);
            return problem(check, message, cure);
        }
    }
    ok(check, "/dev/infiniband can be opened")
}

/// `ip` is this host's end. Where a port needs no GID for it, only a call can tell.
pub fn address(devices: &[Device], ip: IpAddr) -> Option<Finding> {
    let has_it = |port: &Port| port.is_active() && port.addresses.contains(&ip);
    if let Some((device, port)) = ports(devices).find(|(_, port)| has_it(port)) {
        let name = port_name(device, port);
        return Some(if port.has_roce_v2_gid(ip) {
            ok("address", format!("{ip} has a RoCE v2 GID on {name}"))
        } else if port.is_roce {
            warning("address", format!("{ip} has only a RoCE v1 GID on {name}"), ROCE_V1)
        } else {
            ok("address", format!("{ip} is an address of {name}"))
        });
    }
    let other = ports(devices).find_map(|(_, port)| port.usable_address());
    let cure = other.map_or(NEEDS_GID.into(), |other| format!("use {other}, or {NEEDS_GID}"));
    has_only_roce(devices).then(|| {
        problem("address", format!("this host's end would be {ip}, which has no RoCE v2 GID"), cure)
    })
}

fn has_only_roce(devices: &[Device]) -> bool {
    !devices.is_empty() && ports(devices).all(|(_, port)| !port.is_active() || port.is_roce)
}

pub fn memlock(limits: &Limits, connections: u64, settings: &Settings) -> Finding {
    let need = locked_bytes(settings, connections, limits.memlock_bytes);
    let needed = format!("{connections} connections need about {} KiB", need >> 10);
    let Some(limit) = limits.memlock_bytes else {
        return ok("memlock", format!("locked memory is unlimited; {needed}"));
    };
    let (kib, count) = (limit >> 10, connections_within(limit, settings));
    let message = format!("RLIMIT_MEMLOCK is {kib} KiB, which fits {count} connections; {needed}");
    // Both ends of the call that proves the rest must fit.
    if limit < 2 * locked_bytes(settings, 1, Some(limit)) {
        problem("memlock", message, RAISE_MEMLOCK)
    } else if limit < need {
        warning("memlock", message, RAISE_MEMLOCK)
    } else {
        ok("memlock", message)
    }
}

pub fn cores(Limits { cpuset, quota, .. }: &Limits, devices: &[Device]) -> Vec<Finding> {
    let (count, message) = (cpuset.len(), format!("the cpuset is {}", Cores(cpuset.clone())));
    let mut findings = vec![if count < 2 {
        let message = message + ", and a spinning worker takes that core whole";
        warning("cpuset", message, "widen it, or use `idle=sleep`")
    } else {
        ok("cpuset", message)
    }];
    findings.push(match *quota {
        Some(quota) if quota < count as f64 => warning(
            "quota",
            format!("the CPU quota is {quota:.2} cores of {count}; past it, the kernel stops every thread for the rest of its period"),
            "use a cpuset in place of the quota, keep the spinning threads below it, or use `idle=sleep`",
        ),
        _ => ok("quota", "no CPU quota throttles a spinning worker"),
    });
    for Device { name, local_cores, .. } in devices {
        if let Some(Ok(local)) = local_cores.as_deref().map(str::parse::<Cores>)
            && !local.0.iter().any(|core| cpuset.contains(core))
        {
            let message = format!("no core of the cpuset is on the NUMA node of {name}");
            findings.push(warning("numa", message, format!("run the workers on {local}")));
        }
    }
    findings
}

pub fn call(ip: IpAddr, outcome: Result<(), Fault>) -> Finding {
    let call = format!("a call to this host over RDMA at {ip}");
    match outcome {
        Ok(()) => ok("call", format!("{call} works, and so do a bulk read and a bulk write")),
        Err(Fault { kind: Some(ErrorKind::Unsupported), .. }) => {
            let message = "this build of the command has no RDMA support, so no call was tried";
            warning("call", message, NEEDS_VERBS)
        }
        Err(Fault { kind, message }) => {
            let cure = kind.and_then(cure_for).unwrap_or(
                "try `rping` at that address; if it fails too, the fault is in the driver or the network",
            );
            problem("call", format!("{call} fails: {message}"), cure)
        }
    }
}

/// What to do about a connect or a call that failed, where the kind of its error tells.
pub fn cure_for(kind: ErrorKind) -> Option<&'static str> {
    Some(match kind {
        ErrorKind::Unsupported => NEEDS_VERBS,
        ErrorKind::ResourceLimit => RAISE_MEMLOCK,
        ErrorKind::NoDevice | ErrorKind::InvalidAddress => {
            "use the address of the device's own interface, and install `rdma-core` and `ibverbs-providers`"
        }
        ErrorKind::NotListening | ErrorKind::UnknownService => {
            "run `spinrpc serve rdma://0.0.0.0:7471` on the peer, or give the port of the one that runs"
        }
        _ => return None,
    })
}

/// `--test` found devices, and could test none.
pub fn no_test() -> Finding {
    problem("test", "no device can be tested", "see what each device's test says")
}

/// No address was given, and none is known to be both this host's and a device's.
pub fn no_call(devices: &[Device]) -> Finding {
    if has_only_roce(devices) {
        problem("call", "no address of this network namespace has a RoCE v2 GID", NEEDS_GID)
    } else {
        let cure = format!("run `spinrpc doctor IP`, or {NEEDS_IP}");
        warning("call", "no call was tried, as no IP address is known to be a device's", cure)
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let level = match self.level {
            Level::Ok => "ok",
            Level::Warning => "warning",
            Level::Problem => "PROBLEM",
        };
        write!(f, "{level:<9}{}", self.message)?;
        self.cure.iter().try_for_each(|cure| {
            write!(f, "\n         cure: {}", cure.replace('\n', "\n         "))
        })
    }
}
