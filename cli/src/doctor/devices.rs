//! The RDMA devices, as sysfs shows them. That needs no library, and no right to open one.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, UdpSocket};
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::interfaces::{self, Interface};
use super::paths::{Model, PathTaken};
use super::{entries, read, read_value};

/// The most that RoCE's headers take of an Ethernet frame's payload.
const ROCE_HEADER_BYTES: u32 = 96;

#[derive(Serialize)]
pub struct Device {
    pub name: String,
    pub is_iwarp: bool,
    /// Whether it is Soft-RoCE or Soft-iWARP.
    pub is_software: bool,
    pub firmware: Option<String>,
    /// Known once the device has had a connection, as are the `paths`.
    pub model: Option<Model>,
    pub paths: Vec<PathTaken>,
    pub numa_node: Option<u32>,
    /// The cores of that node.
    pub local_cores: Option<String>,
    pub ports: Vec<Port>,
}

#[derive(Serialize)]
pub struct Port {
    pub number: u32,
    pub state: String,
    pub link_layer: String,
    /// InfiniBand and iWARP find a device by its interface, and have no GID for each address.
    #[serde(skip)]
    pub is_roce: bool,
    pub rate: Option<String>,
    pub interface: Option<String>,
    pub interface_mtu: Option<u32>,
    /// On RoCE, the largest packet that fits that. On InfiniBand the subnet manager sets it.
    pub mtu: Option<u32>,
    pub gids: Vec<Gid>,
    /// The IP addresses that lead to this port.
    pub addresses: Vec<IpAddr>,
}

#[derive(Serialize)]
pub struct Gid {
    pub index: u32,
    pub gid: Ipv6Addr,
    pub kind: Option<String>,
    pub address: Option<IpAddr>,
    pub interface: Option<String>,
}

/// `addresses` has each IP address of this host, with the index of its interface.
pub fn survey(root: &Path, addresses: &[(u32, IpAddr)]) -> Vec<Device> {
    let interfaces = interfaces::survey(root, addresses);
    let device = |(name, path): (String, PathBuf)| {
        let is_iwarp = read(path.join("node_type")).is_some_and(|kind| kind.contains("RNIC"));
        let numa_node = read_value(path.join("device/numa_node"));
        // Soft-RoCE names its interface as its parent. Soft-iWARP does not on every kernel.
        let parent = read(path.join("parent"));
        let port = |(number, path): (String, PathBuf)| {
            let number = number.parse().ok()?;
            Some(Port::survey(number, &path, is_iwarp, parent.as_deref(), &interfaces))
        };
        Device {
            is_software: parent.is_some()
                || read(path.join("node_desc")).is_some_and(|text| text.starts_with("Software")),
            name,
            is_iwarp,
            firmware: read(path.join("fw_ver")).filter(|version| !version.is_empty()),
            model: None,
            paths: Vec::new(),
            numa_node,
            local_cores: numa_node.and(read(path.join("device/local_cpulist"))),
            ports: entries(path.join("ports")).into_iter().filter_map(port).collect(),
        }
    };
    entries(root.join("sys/class/infiniband")).into_iter().map(device).collect()
}

/// Every port, with its device.
pub fn ports(devices: &[Device]) -> impl Iterator<Item = (&Device, &Port)> {
    devices.iter().flat_map(|device| device.ports.iter().map(move |port| (device, port)))
}

impl Port {
    fn survey(
        number: u32,
        path: &Path,
        is_iwarp: bool,
        parent: Option<&str>,
        interfaces: &[Interface],
    ) -> Self {
        let link_layer = read(path.join("link_layer")).unwrap_or_default();
        let is_roce = link_layer == "Ethernet" && !is_iwarp;
        let gid = |(index, file): (String, PathBuf)| {
            let gid = read_value::<Ipv6Addr>(file).filter(|gid| gid.to_bits() as u64 != 0)?;
            let [kind, interface] = ["types", "ndevs"]
                .map(|table| read(path.join("gid_attrs").join(table).join(&index)));
            let address = is_roce.then(|| gid.to_canonical());
            Some(Gid { index: index.parse().ok()?, gid, kind, address, interface })
        };
        let gids: Vec<_> = entries(path.join("gids")).into_iter().filter_map(gid).collect();
        let named = gids.iter().find_map(|gid| gid.interface.clone());
        let named =
            named.or(parent.map(Into::into)).or_else(|| read(path.join("gid_attrs/ndevs/0")));
        let first_gid = read_value(path.join("gids/0"));
        let is_named = |interface: &&Interface| Some(&interface.name) == named.as_ref();
        let is_own = |interface: &&Interface| {
            is_named(interface)
                || (!is_roce && first_gid.is_some_and(|gid| interface.belongs_to(gid)))
        };
        let own: Vec<_> = interfaces.iter().filter(is_own).collect();
        let mut addresses: Vec<_> = if is_roce {
            gids.iter().filter_map(|gid| gid.address).collect()
        } else {
            own.iter().flat_map(|interface| interface.addresses.iter().copied()).collect()
        };
        addresses.sort();
        addresses.dedup();
        let main = own.iter().copied().find(is_named).or(own.first().copied());
        let interface_mtu = main.and_then(|interface| interface.mtu);
        let interface = named.or(main.map(|interface| interface.name.clone()));
        let fits = |mtu: &u32| is_roce && interface_mtu >= Some(mtu + ROCE_HEADER_BYTES);
        Self {
            number,
            // It is written as `4: ACTIVE`.
            state: read(path.join("state"))
                .and_then(|state| Some(state.split_once(": ")?.1.into()))
                .unwrap_or_default(),
            link_layer,
            is_roce,
            rate: read(path.join("rate")),
            interface,
            interface_mtu,
            mtu: [4096, 2048, 1024, 512, 256].into_iter().find(fits),
            gids,
            addresses,
        }
    }

    pub fn is_active(&self) -> bool {
        self.state == "ACTIVE"
    }

    pub fn roce_v2_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let of_v2 = self.gids.iter().filter(|gid| gid.kind.as_deref() == Some("RoCE v2"));
        of_v2.filter_map(|gid| gid.address)
    }

    /// The addresses that another host can name: those with a RoCE v2 GID first, and then IPv4.
    fn usable_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let is_link_local =
            |ip: &IpAddr| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        let mut usable = self.addresses.clone();
        usable.retain(|ip| self.is_active() && !is_link_local(ip));
        usable.sort_by_key(|ip| !self.has_roce_v2_gid(*ip));
        usable.into_iter()
    }

    pub fn usable_address(&self) -> Option<IpAddr> {
        self.usable_addresses().next()
    }

    /// A usable address that this process can listen on. A container may be shown its host's GIDs.
    pub fn own_address(&self) -> Option<SocketAddr> {
        self.usable_addresses().map(|ip| (ip, 0).into()).find(|own| UdpSocket::bind(own).is_ok())
    }

    pub fn has_roce_v2_gid(&self, ip: IpAddr) -> bool {
        self.roce_v2_addresses().any(|known| known == ip)
    }
}

fn list<const N: usize>(facts: [Option<String>; N]) -> String {
    facts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let node = self.numa_node.map_or("no NUMA node".into(), |node| format!("NUMA node {node}"));
        let facts = [
            self.is_iwarp.then(|| "iWARP".into()),
            self.is_software.then(|| "software".into()),
            Some(node),
            self.model.as_ref().map(|it| format!("vendor {:#x}, part {}", it.vendor, it.part)),
            self.firmware.as_ref().map(|version| format!("firmware {version}")),
        ];
        writeln!(f, "{}: {}", self.name, list(facts))?;
        for port in &self.ports {
            let interface = port.interface.as_ref().zip(port.interface_mtu);
            let facts = [
                Some(port.state.clone()),
                Some(port.link_layer.clone()),
                port.rate.clone(),
                port.mtu.map(|mtu| format!("MTU {mtu}")),
                interface.map(|(name, mtu)| format!("on {name} with MTU {mtu}")),
            ];
            writeln!(f, "  port {}: {}", port.number, list(facts))?;
            if port.gids.iter().all(|gid| gid.address.is_none()) {
                port.addresses.iter().try_for_each(|ip| writeln!(f, "    address {ip}"))?;
            }
            for Gid { index, gid, kind, address, interface } in &port.gids {
                let [kind, interface] =
                    [kind, interface].map(|text| text.as_deref().unwrap_or_default());
                let address = address.unwrap_or((*gid).into());
                writeln!(f, "    GID {index:<3} {kind:<10} {address:<26} {interface}")?;
            }
        }
        Ok(())
    }
}
