//! The network interfaces of InfiniBand and iWARP ports, and their IP addresses.
//!
//! A RoCE port lists both in its GID table. The others have a GID that only names the hardware, so
//! their interfaces are found by hardware address, and the IP addresses are asked of the kernel.

use std::net::{IpAddr, Ipv6Addr};
use std::path::{Path, PathBuf};

use super::{entries, read, read_value};

pub struct Interface {
    pub name: String,
    hardware_address: Vec<u8>,
    pub mtu: Option<u32>,
    pub addresses: Vec<IpAddr>,
}

/// `addresses` has each IP address with the index of its interface.
pub fn survey(root: &Path, addresses: &[(u32, IpAddr)]) -> Vec<Interface> {
    let interface = |(name, path): (String, PathBuf)| {
        let index = read_value(path.join("ifindex"));
        let hardware = read(path.join("address")).unwrap_or_default();
        let own = addresses.iter().filter(|(owner, _)| Some(*owner) == index);
        Interface {
            name,
            hardware_address: hardware.split(':').flat_map(|b| u8::from_str_radix(b, 16)).collect(),
            mtu: read_value(path.join("mtu")),
            addresses: own.map(|(_, ip)| *ip).collect(),
        }
    };
    entries(root.join("sys/class/net")).into_iter().map(interface).collect()
}

impl Interface {
    /// Whether this is an interface of the InfiniBand or iWARP port whose first GID is `gid`. A port
    /// has several if it has partitions or VLANs.
    pub fn belongs_to(&self, gid: Ipv6Addr) -> bool {
        let (hardware, gid) = (&self.hardware_address[..], gid.octets());
        match hardware.len() {
            // An IPoIB address ends in the port's GUID, as the GID does.
            20 => hardware[12..] == gid[8..],
            // An iWARP port's GID starts with the MAC address. That of `lo` is all zeros.
            6 => hardware == &gid[..6] && hardware != [0; 6],
            _ => false,
        }
    }
}

/// The IP addresses of this network namespace, each with the index of its interface. There are none
/// if the kernel will not tell.
pub fn addresses() -> Vec<(u32, IpAddr)> {
    let all = if_addrs::get_if_addrs().unwrap_or_default();
    all.iter().filter_map(|interface| Some((interface.index?, interface.ip()))).collect()
}
