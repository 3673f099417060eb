//! Hosts that the guest cannot be, as trees of files.

use std::net::IpAddr;
use std::path::PathBuf;
use std::{env, fs, process};

use spinrpc::Settings;

use super::checks::{self, Finding, Level};
use super::limits::{Limits, connections_within, locked_bytes};
use super::{devices, interfaces};

struct Root(PathBuf);

impl Root {
    /// `files` has a line of `path=contents` for each. `PORT` stands for the one port's folder.
    fn new(name: &str, files: &str) -> Self {
        let root = env::temp_dir().join(format!("spinrpc-{name}-{}", process::id()));
        for (path, contents) in files.lines().filter_map(|line| line.trim().split_once('=')) {
            let path = root.join(path.replace("PORT", "sys/class/infiniband/mlx5_0/ports/1"));
            fs::create_dir_all(path.parent().unwrap())
                .and_then(|()| fs::write(path, contents))
                .unwrap();
        }
        Self(root)
    }
}

impl Drop for Root {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

fn levels(findings: &[Finding]) -> Vec<(&str, Level)> {
    findings.iter().map(|finding| (finding.check, finding.level)).collect()
}

#[test]
fn a_container_on_a_veth_has_no_gid_and_no_device_files() {
    let root = Root::new(
        "veth",
        "PORT/state=4: ACTIVE
         PORT/link_layer=Ethernet
         PORT/gids/0=0000:0000:0000:0000:0000:0000:0000:0000",
    );
    let devices = devices::survey(&root.0, &[]);
    assert_eq!(
        levels(&checks::devices(&root.0, &devices)),
        [("gid", Level::Problem), ("files", Level::Problem)]
    );
    assert!(
        checks::address(&devices, [172, 17, 0, 2].into())
            .unwrap()
            .cure
            .unwrap()
            .contains("a veth address has no GID")
    );
}

#[test]
fn a_small_mtu_a_far_node_and_a_quota_of_an_ancestor_are_warned_of() {
    let root = Root::new(
        "far",
        "PORT/state=4: ACTIVE
         PORT/link_layer=Ethernet
         PORT/gids/3=0000:0000:0000:0000:0000:ffff:c000:0201
         PORT/gid_attrs/types/3=RoCE v2
         PORT/gid_attrs/ndevs/3=eth2
         sys/class/net/eth2/mtu=1500
         sys/class/infiniband/mlx5_0/device/numa_node=1
         sys/class/infiniband/mlx5_0/device/local_cpulist=8-15
         dev/infiniband/rdma_cm=
         dev/infiniband/uverbs0=
         proc/self/cgroup=0::/pod/app
         sys/fs/cgroup/pod/app/cpu.max=max 100000
         sys/fs/cgroup/pod/cpu.max=150000 100000",
    );
    let (devices, limits) =
        (devices::survey(&root.0, &[]), Limits { cpuset: vec![0, 1], ..Limits::survey(&root.0) });
    assert_eq!(
        (devices[0].numa_node, devices[0].ports[0].mtu, limits.quota),
        (Some(1), Some(1024), Some(1.5))
    );
    assert_eq!(
        levels(&checks::devices(&root.0, &devices)),
        [("port", Level::Warning), ("files", Level::Ok)]
    );
    assert_eq!(checks::address(&devices, [192, 0, 2, 1].into()).unwrap().level, Level::Ok);

    let findings = checks::cores(&limits, &devices);
    assert_eq!(
        levels(&findings),
        [("cpuset", Level::Ok), ("quota", Level::Warning), ("numa", Level::Warning)]
    );
    assert_eq!(findings[2].cure.as_deref(), Some("run the workers on 8-15"));
}

#[test]
fn a_quota_is_found_in_the_first_version_of_control_groups() {
    let root = Root::new(
        "v1",
        "proc/self/cgroup=4:cpu,cpuacct:/docker/abc
         sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us=50000
         sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us=100000",
    );
    assert_eq!(Limits::survey(&root.0).quota, Some(0.5));
}

#[test]
fn a_port_with_only_roce_v1_is_warned_of_and_can_be_used() {
    let root = Root::new(
        "roce-v1",
        "PORT/state=4: ACTIVE
         PORT/link_layer=Ethernet
         PORT/gids/1=0000:0000:0000:0000:0000:ffff:c000:0201
         PORT/gid_attrs/types/1=IB/RoCE v1",
    );
    let (devices, ip) = (devices::survey(&root.0, &[]), IpAddr::from([192, 0, 2, 1]));
    assert_eq!(levels(&checks::devices(&root.0, &devices))[0], ("gid", Level::Warning));
    assert_eq!(checks::address(&devices, ip).unwrap().level, Level::Warning);
    assert_eq!(devices[0].ports[0].usable_address(), Some(ip));
}

#[test]
fn an_infiniband_port_has_the_addresses_of_its_ipoib_interfaces() {
    let root = Root::new(
        "ipoib",
        "PORT/state=4: ACTIVE
         PORT/link_layer=InfiniBand
         PORT/gids/0=fe80:0000:0000:0000:0002:c903:0000:0002
         sys/class/net/ib0/ifindex=3
         sys/class/net/ib0/address=00:00:10:49:fe:80:00:00:00:00:00:00:00:02:c9:03:00:00:00:01
         sys/class/net/ib1/ifindex=4
         sys/class/net/ib1/address=00:00:10:4a:fe:80:00:00:00:00:00:00:00:02:c9:03:00:00:00:02
         sys/class/net/ib1.8001/ifindex=5
         sys/class/net/ib1.8001/address=00:00:10:4b:fe:80:00:00:00:00:00:00:00:02:c9:03:00:00:00:02",
    );
    let [other, own] = [1, 2].map(|host| IpAddr::from([192, 0, 2, host]));
    let devices = devices::survey(&root.0, &[(3, other), (5, own)]);
    let port = &devices[0].ports[0];
    assert_eq!((port.interface.as_deref(), &port.addresses[..]), (Some("ib1"), &[own][..]));

    let devices = devices::survey(&root.0, &[(3, other)]);
    assert!(checks::why_untestable(&devices[0], &devices[0].ports[0]).1.contains("IPoIB"));
}

#[test]
fn an_iwarp_port_finds_its_interface_by_its_parent_or_its_mac_address() {
    for (clue, is_software) in [
        ("sys/class/infiniband/mlx5_0/parent=eth1", true),
        ("PORT/gids/0=0200:0000:0007:0000:0000:0000:0000:0000", false),
    ] {
        let files = "PORT/state=4: ACTIVE
             PORT/link_layer=Ethernet
             sys/class/infiniband/mlx5_0/node_type=4: RNIC
             sys/class/net/eth1/ifindex=2
             sys/class/net/eth1/address=02:00:00:00:00:07";
        let (root, ip) = (Root::new("iwarp", &format!("{files}\n{clue}")), [192, 0, 2, 1].into());
        let device = devices::survey(&root.0, &[(2, ip)]).remove(0);
        let port = &device.ports[0];
        assert_eq!((port.interface.as_deref(), port.usable_address()), (Some("eth1"), Some(ip)));
        assert_eq!(device.is_software, is_software);
    }
}

#[test]
fn the_kernel_tells_the_address_of_the_loopback_interface() {
    assert!(interfaces::addresses().contains(&(1, [127, 0, 0, 1].into())));
}

#[test]
fn the_connections_that_fit_a_limit_count_the_shared_pool() {
    let settings = Settings::new();
    for limit in [0, 64 << 10, 8 << 20, 64 << 20, 1 << 40] {
        let count = connections_within(limit, &settings);
        assert!(
            (locked_bytes(&settings, count, Some(limit))
                ..locked_bytes(&settings, count + 1, Some(limit)))
                .contains(&limit)
        );
    }
    assert!(connections_within(64 << 20, &settings) > 500);
    assert!(connections_within(64 << 20, &settings.shared_receives(false)) < 150);
}
