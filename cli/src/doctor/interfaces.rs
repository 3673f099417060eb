//! The network interfaces of InfiniBand and iWARP ports, and their IP addresses.
//!
//! A RoCE port lists both in its GID table. The others have a GID that only names the hardware, so
//! their interfaces are found by hardware address, and the IP addresses are asked of the kernel.

use std::net::{IpAddr, Ipv6Addr};
use std::path::{Path, PathBuf};

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType, recv, send, socket};

use super::{entries, read};

pub struct Interface {
    pub name: String,
    hardware_address: Vec<u8>,
    pub mtu: Option<u32>,
    pub addresses: Vec<IpAddr>,
}

/// `addresses` has each IP address with the index of its interface.
pub fn survey(root: &Path, addresses: &[(u32, IpAddr)]) -> Vec<Interface> {
    let interface = |(name, path): (String, PathBuf)| {
        let index = read(path.join("ifindex")).and_then(|index| index.parse().ok());
        let hardware = read(path.join("address")).unwrap_or_default();
        let own = addresses.iter().filter(|(owner, _)| Some(*owner) == index);
        Interface {
            name,
            hardware_address: hardware.split(':').flat_map(|b| u8::from_str_radix(b, 16)).collect(),
            mtu: read(path.join("mtu")).and_then(|mtu| mtu.parse().ok()),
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
    dump_addresses().unwrap_or_default()
}

// From rtnetlink(7).
const HEADER_BYTES: usize = 16;
const IFADDRMSG_BYTES: usize = 8;
const RTM_NEWADDR: u16 = 20;
const RTM_GETADDR: u16 = 22;
const NLM_F_REQUEST_AND_DUMP: u16 = 0x301;
const IFA_ADDRESS: u16 = 1;
const IFA_LOCAL: u16 = 2;

fn dump_addresses() -> Option<Vec<(u32, IpAddr)>> {
    let mut request = [0; HEADER_BYTES + IFADDRMSG_BYTES];
    request[..4].copy_from_slice(&((HEADER_BYTES + IFADDRMSG_BYTES) as u32).to_ne_bytes());
    request[4..6].copy_from_slice(&RTM_GETADDR.to_ne_bytes());
    request[6..8].copy_from_slice(&NLM_F_REQUEST_AND_DUMP.to_ne_bytes());
    let kernel = socket(AddressFamily::NETLINK, SocketType::RAW, None).ok()?;
    send(&kernel, &request, SendFlags::empty()).ok()?;

    // The kernel puts at most 32 KiB in one part of a dump.
    let (mut found, mut buffer) = (Vec::new(), vec![0; 32 << 10]);
    loop {
        let (len, _) = recv(&kernel, &mut buffer[..], RecvFlags::empty()).ok()?;
        let mut rest = &buffer[..len];
        while !rest.is_empty() {
            let len = u32::from_ne_bytes(field(rest, 0)?) as usize;
            if u16::from_ne_bytes(field(rest, 4)?) != RTM_NEWADDR {
                return Some(found);
            }
            found.extend(parse_address(rest.get(HEADER_BYTES..len)?));
            rest = rest.get(len.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

fn parse_address(message: &[u8]) -> Option<(u32, IpAddr)> {
    let (mut rest, mut ip) = (message.get(IFADDRMSG_BYTES..)?, None);
    while !rest.is_empty() {
        let len = usize::from(u16::from_ne_bytes(field(rest, 0)?));
        let value = rest.get(4..len)?;
        let as_ip = <[u8; 4]>::try_from(value)
            .map(IpAddr::from)
            .or_else(|_| <[u8; 16]>::try_from(value).map(IpAddr::from));
        // Where both are given, IFA_ADDRESS may be the far end of a point-to-point link.
        match u16::from_ne_bytes(field(rest, 2)?) {
            IFA_LOCAL => ip = as_ip.ok(),
            IFA_ADDRESS => ip = ip.or(as_ip.ok()),
            _ => {}
        }
        rest = rest.get(len.next_multiple_of(4)..).unwrap_or_default();
    }
    Some((u32::from_ne_bytes(field(message, 4)?), ip?))
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}
