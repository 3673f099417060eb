//! Servers and clients that start, work and die, on each real fabric.

use rustix::process::Signal;

use crate::process::{Running, fails, holdings, is_asleep, json, load, spinrpc, succeeds, until};

on_each_fabric![
    serve_answers_ping_and_bench_and_exits_0_on_a_signal,
    bench_exits_1_if_a_call_fails,
    serve_and_bench_can_sleep,
    bench_moves_lent_memory_both_ways,
    a_server_killed_under_load_fails_its_calls_and_frees_its_address,
    a_client_killed_under_load_leaves_nothing_in_the_server,
    after_500_connections_everything_is_back_where_it_began,
];

fn serve(address: &str) -> (Running, String) {
    Running::serve(spinrpc(&format!("serve {address}")))
}

fn serve_answers_ping_and_bench_and_exits_0_on_a_signal(address: &str) {
    for (signal, load) in [
        (Signal::INT, "--size 0"),
        (Signal::TERM, "--size 100000 --depth 4 --connections 3 --cores 0,1"),
    ] {
        let (server, address) = serve(address);
        assert!(succeeds(spinrpc(&format!("ping {address}"))).contains("worker 0 of 1 answered"));
        let report =
            json(&succeeds(spinrpc(&format!("bench {address} --seconds 0.2 --json {load}"))));
        let figures = ["p50_ns", "p99_ns", "p999_ns"].map(|key| report[key].as_u64().unwrap());
        assert!(
            figures[0] > 0 && figures.is_sorted() && report["errors"] == 0 && report["format"] == 1,
            "{report}"
        );
        assert!(report["calls"].as_u64() > Some(0) && report["calls_per_sec"].as_f64() > Some(0.0));
        server.signal(signal);
        assert!(server.finish().status.success());
        fails(spinrpc(&format!("ping {address}")), "nobody is listening");
    }
}

fn serve_and_bench_can_sleep(address: &str) {
    let (server, address) = serve(&format!("{address} --idle sleep"));
    let report = json(&succeeds(spinrpc(&format!(
        "bench shm://nobody,{address} --idle sleep --seconds 0.2 --json"
    ))));
    assert!(report["calls"].as_u64() > Some(0) && report["errors"] == 0, "{report}");
    until(|| is_asleep(server.pid()));
    server.signal(Signal::TERM);
    assert!(server.finish().status.success());
}

fn bench_moves_lent_memory_both_ways(address: &str) {
    let (_server, address) = serve(address);
    for (direction, size) in [("read", 5), ("read", 5_000_001), ("write", 5), ("write", 5_000_001)]
    {
        let bench = format!(
            "bench {address} --bulk {direction} --size {size} --depth 2 --seconds 0.1 --json"
        );
        let report = json(&succeeds(spinrpc(&bench)));
        assert!(
            report["bytes_per_sec"].as_f64() > Some(0.0) && report["bulk"] == direction,
            "{report}"
        );
    }
    for options in ["read --pages 40", "write --pages 40 --lasting-key"] {
        let report = json(&succeeds(spinrpc(&format!(
            "bench {address} --bulk {options} --size 1000 --seconds 0.1 --json"
        ))));
        let bytes_per_call =
            report["bytes_per_sec"].as_f64().unwrap() / report["calls_per_sec"].as_f64().unwrap();
        assert!(report["pages"] == 40 && bytes_per_call.round() == 40_000.0, "{report}");
    }
    let device = &json(&succeeds(spinrpc(&format!("stats {address} --json"))))["devices"][0];
    let has_moved =
        ["read_bytes", "written_bytes"].map(|field| device[field].as_u64() > Some(5_000_000));
    assert!(has_moved == [true; 2] && device["message_bytes"] == 0, "{device}");
    let view = succeeds(spinrpc(&format!("stats {address}")));
    assert!(
        view.contains("in messages") && view.trim_end().ends_with(device["name"].as_str().unwrap()),
        "{view}"
    );
}

fn bench_exits_1_if_a_call_fails(address: &str) {
    let (_server, address) = serve(address);
    let report =
        json(&fails(spinrpc(&format!("bench {address} --size 68000000 --json")), "too large"));
    assert!(report["calls"] == 0 && report["errors"] == 1);
}

fn a_server_killed_under_load_fails_its_calls_and_frees_its_address(address: &str) {
    let (server, address) = serve(address);
    let bench = load(&address);
    drop(server);
    let report = json(&bench.fails("Echo.echo: the peer"));
    assert!(report["calls"].as_u64() > Some(0) && report["errors"] == 16, "{report}");
    let _again = serve(&address);
    succeeds(spinrpc(&format!("ping {address}")));
}

fn a_client_killed_under_load_leaves_nothing_in_the_server(address: &str) {
    let (server, address) = serve(address);
    let (before, bench) = (holdings(server.pid()), load(&address));
    assert!(holdings(server.pid()).has_connection());
    drop(bench);
    until(|| holdings(server.pid()) == before);
    succeeds(spinrpc(&format!("ping {address}")));
}

fn after_500_connections_everything_is_back_where_it_began(address: &str) {
    #[spinrpc::service]
    trait Echo {
        fn add(&self, a: i64, b: i64) -> i64;
    }
    let (server, address) = serve(address);
    let pids = [server.pid(), std::process::id()];
    let kernel_objects = || {
        let mut show = std::process::Command::new("rdma");
        show.args(["resource", "show"]);
        address.starts_with("rdma").then(|| succeeds(show))
    };
    let call = |number| {
        assert_eq!(
            EchoClient::connect(&address).unwrap().add(number, 1).wait().unwrap(),
            number + 1
        )
    };

    // The first connection starts this process's control thread, which stays.
    let idle_server = holdings(pids[0]);
    call(0);
    until(|| holdings(pids[0]) == idle_server && !holdings(pids[1]).has_connection());
    let mut before = None;
    until(|| before.replace((pids.map(holdings), kernel_objects())) == before);

    (0..500).for_each(call);
    until(|| Some((pids.map(holdings), kernel_objects())) == before);
}
