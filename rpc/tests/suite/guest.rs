//! What needs the guest: Soft-RoCE's counters, its IPv6 address, and a name for its host.

use std::sync::Barrier;
use std::time::Duration;

use spinrpc::ErrorKind::*;
use spinrpc::{Connection, Idle, Server, Settings};

use crate::conformance::flow_control;
use crate::support::model::ModelClient;
use crate::support::probe::{self, ProbeClient};
use crate::support::{Net, fails, pattern};

const PATIENCE: Duration = Duration::from_secs(600);

fn receiver_not_ready_counts() -> [u64; 2] {
    // The kernel serves the counters from a cache that lasts 10 ms.
    std::thread::sleep(Duration::from_millis(30));
    ["rcvd_rnr_err", "send_rnr_err"].map(|name| {
        let path = format!("/sys/class/infiniband/rxe0/ports/1/hw_counters/{name}");
        std::fs::read_to_string(path).expect("this is not the guest").trim().parse().unwrap()
    })
}

#[test]
fn the_rnr_counters_stay_at_zero_under_load() {
    Net::verbs().run(flow_control::a_deep_pipeline_over_a_window_of_four_finishes);
    Net::verbs().run(flow_control::slow_handlers_hold_no_receive_slot);
    assert_eq!(receiver_not_ready_counts(), [0, 0]);
}

/// Four threads each start a call of several packets on every connection at once. Two then stop polling,
/// with backlogs and borrowed slots, until the other two have finished.
#[test]
fn a_thousand_connections_that_burst_at_once_meet_no_rnr() {
    let served = Net::verbs().serve();
    let (address, payload) = (served.address(), &pattern(40_000));
    let (connected, served_first) = (&Barrier::new(4), &Barrier::new(4));
    std::thread::scope(|scope| {
        for stops in [false, true, false, true] {
            scope.spawn(move || {
                let options = Connection::builder().timeout(PATIENCE);
                let options =
                    options.settings(Settings::new().connect_timeout(PATIENCE).idle(Idle::SLEEP));
                let connect = |_| ProbeClient::new(options.connect(address).unwrap());
                let crowd: Vec<_> = (0..250).map(connect).collect();
                connected.wait();
                let calls: Vec<_> = crowd.iter().map(|probe| probe.echo(payload).start()).collect();
                if stops {
                    served_first.wait();
                }
                let outcomes: Vec<_> = calls.into_iter().map(|call| call.wait()).collect();
                if !stops {
                    served_first.wait();
                }
                outcomes.into_iter().for_each(|echo| assert!(echo.unwrap() == *payload));
            });
        }
    });
    assert_eq!(receiver_not_ready_counts(), [0, 0]);
}

#[test]
fn ipv4_ipv6_wildcards_and_host_names_all_work() {
    let listens =
        ["192.0.2.1:0", "[2001:db8::1]:0", "spinrpc-guest:0", "0.0.0.0:7000", "[::]:7000"];
    let builder = listens
        .iter()
        .fold(Server::builder(), |builder, place| builder.listen(format!("rdma://{place}")));
    let served = Net::verbs().serve_exactly(builder);
    let named =
        ["192.0.2.1", "[2001:db8::1]", "spinrpc-guest"].map(|host| format!("rdma://{host}:7000"));
    for address in served.addresses[..3].iter().map(ToString::to_string).chain(named) {
        assert_eq!(
            ProbeClient::connect(&address).unwrap().add(1, 2).wait().unwrap(),
            3,
            "{address}"
        );
    }
    assert!(served.addresses.iter().all(|address| address.port() > Some(0)));
}

#[test]
fn addresses_that_rdma_cannot_use_name_the_cure() {
    let listen = |address| probe::add_to(Server::builder().listen(address)).0.embed();
    for address in ["rdma://127.0.0.1:7471", "rdma://[::1]:7471", "rdma://localhost:7471"] {
        fails(
            Connection::connect(address),
            InvalidAddress,
            "use the address of the RDMA device's interface",
        );
        fails(listen(address), InvalidAddress, "RoCE cannot use a loopback address");
    }
    fails(
        listen("rdma://192.0.2.99:7471"),
        NoDevice,
        "no RDMA device of this host has that address",
    );
    fails(Connection::connect("rdma://[fe80::1]:7471"), InvalidAddress, "needs its interface");
    fails(Connection::connect("rdma://no-such-host.invalid:7471"), Unreachable, "cannot look up");
}

#[test]
fn tos_and_source_reach_the_device() {
    Net::verbs().run(|net| {
        let served = net.serve_exactly(Server::builder().listen("rdma://0.0.0.0:0?tos=0x20"));
        let address = format!("rdma://192.0.2.1:{}", served.address().port().unwrap());
        let add_address = ["address", "replace", "192.0.2.9/24", "dev", "eth0"];
        assert!(std::process::Command::new("ip").args(add_address).status().unwrap().success());
        // The device learns of the address a moment later.
        let model = net.until_some(|| {
            ModelClient::connect(format!("{address}?tos=104&source=192.0.2.9")).ok()
        });
        assert!(model.inspect().wait().unwrap().0.starts_with("rdma://192.0.2.9:"));
        fails(ModelClient::connect(format!("{address}?source=192.0.2.77")), NoDevice, "`source`");
    });
}
