//! Mistakes in setting up, each of which must name its cause and its cure.

use spinrpc::ErrorKind::*;
use spinrpc::{Connection, Server, ServerBuilder, Settings};

use crate::support::{Net, fails, millis, probe};

fn server() -> ServerBuilder {
    probe::add_to(Server::builder().listen(Net::shm().address())).0
}

#[test]
fn a_malformed_address_is_refused_on_both_sides() {
    fails(
        Connection::connect("localhost:7471"),
        InvalidAddress,
        "write rdma://HOST:PORT, tcp://HOST:PORT or",
    );
    fails(server().listen("shm://a b").start(), InvalidAddress, "letters, digits");
    fails(server().listen("shm://a?worker=0").start(), InvalidAddress, "is for clients");
}

#[test]
fn cores_must_be_in_the_cpuset() {
    fails(server().cores([4095]).start(), InvalidSettings, "core 4095 is not in the cpuset [");
    fails(server().workers(4095).start(), InvalidSettings, "use fewer");
    let core = core_affinity::get_core_ids().unwrap()[0].id;
    fails(server().cores([core, core]).start(), InvalidSettings, "twice");
    fails(server().cores([core]).workers(2).start(), InvalidSettings, "disagree");
    fails(server().cores([core]).embed(), InvalidSettings, "use `workers`");
}

#[test]
fn workers_are_pinned_to_their_cores() {
    #[spinrpc::service]
    trait Placed {
        fn cores(&self) -> (Option<usize>, Vec<usize>);
    }
    impl Placed for spinrpc::WorkerInfo {
        fn cores(&self) -> (Option<usize>, Vec<usize>) {
            (
                self.core(),
                core_affinity::get_core_ids().unwrap().iter().map(|core| core.id).collect(),
            )
        }
    }
    let core = core_affinity::get_core_ids().unwrap()[0].id;
    let server = server().service(PlacedServer::new).cores([core]).start().unwrap();
    let placed = PlacedClient::connect(&server.addresses()[0]).unwrap();
    assert_eq!(placed.cores().wait().unwrap(), (Some(core), vec![core]));
}

#[test]
fn an_incomplete_or_impossible_server_does_not_start() {
    fails(Server::builder().listen("shm://nothing").start(), InvalidSettings, "call `service`");
    fails(probe::add_to(Server::builder()).0.start(), InvalidSettings, "call `listen`");
    fails(server().workers(0).start(), InvalidSettings, "from 1 to");
    fails(server().call_window(0, 1).start(), InvalidSettings, "call_window");
    fails(probe::add_to(server()).0.start(), InvalidSettings, "served twice");
}

#[test]
fn settings_out_of_range_are_refused_on_both_sides() {
    for (settings, cause) in [
        (Settings::new().window(0), "`window` is 0; it must be from 1 to 1024"),
        (Settings::new().slot_size(1 << 16), "`slot_size`"),
        (Settings::new().max_message_size(usize::MAX), "`max_message_size`"),
        (Settings::new().keep_alive(millis(0)), "`keep_alive`"),
        (Settings::new().ack_timeout(millis(0)), "`ack_timeout`"),
    ] {
        fails(server().settings(settings.clone()).start(), InvalidSettings, cause);
        fails(
            Connection::builder().settings(settings).connect("shm://any"),
            InvalidSettings,
            cause,
        );
    }
}

#[test]
fn names_with_the_same_hash_are_found_at_start_up() {
    #[spinrpc::service]
    trait Unlucky {
        fn m9567(&self) {}
        fn m10880(&self) {}
    }
    impl Unlucky for () {}
    fails(
        server().service(|_| UnluckyServer::new(())).start(),
        InvalidSettings,
        "same hash; rename one",
    );
}

#[test]
fn a_service_that_panics_while_it_is_built_stops_the_start() {
    #[spinrpc::service]
    trait Doomed {}
    impl Doomed for () {}
    let build = |_| -> DoomedServer<()> { std::panic::resume_unwind(Box::new("no disk")) };
    fails(server().service(build).start(), Panicked, "no disk");
}
