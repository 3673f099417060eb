//! Calls from a server to the services that its client offers.

use std::sync::{Arc, Mutex};

use spinrpc::ErrorKind::*;
use spinrpc::testing::block_on;
use spinrpc::{
    Connection, ConnectionBuilder, Context, ExportedMemory, Memory, Peer, Result, Server,
    ServerBuilder, Settings, SharedConnection,
};

use crate::support::cache::CacheClient;
use crate::support::disk::DiskClient;
use crate::support::model::ModelClient;
use crate::support::probe::{self, ProbeClient, Tally};
use crate::support::raw::RawPeer;
use crate::support::{Net, Served, fails, millis, pattern};

on_every_fabric![
    a_handler_calls_its_caller_which_calls_back_again,
    streams_of_both_sides_run_at_once,
    deadlines_and_cancellation_reach_a_clients_handlers,
    loans_and_exports_work_towards_a_client,
    a_clients_limits_hold_its_server_back,
    a_server_fails_only_the_call_whose_answer_has_no_room,
    a_server_learns_that_its_peer_has_gone_and_can_send_it_away,
    a_shared_connection_offers_the_same_services_after_a_reconnect,
    a_shutdown_lets_calls_to_clients_finish,
    a_peer_that_cannot_take_part_gives_a_clear_error,
    a_client_gains_nothing_by_serving_a_server_that_does_not_call,
    a_servers_own_window_bounds_its_calls_to_a_client,
    handles_that_are_dropped_after_a_message_leave_nothing_behind,
];

#[spinrpc::service]
trait Rally {
    /// Hits the ball back until the count is used up.
    #[fallible]
    async fn hit(&self, cx: &Context, count: u8) -> Result<u8> {
        let Some(left) = count.checked_sub(1) else { return Ok(0) };
        Ok(1 + RallyClient::new(cx.peer().connection()?).hit(left).within(cx).await?)
    }
}

impl Rally for () {}

#[spinrpc::service]
trait Postman {
    /// Sends its caller a message over a handle of its own. Returns the bytes that its worker holds.
    #[fallible]
    async fn post(&self, cx: &Context) -> Result<isize> {
        ModelClient::new(cx.peer().shared_connection()?).note(0, &[]).await?;
        Ok(crate::support::allocations::bytes_held())
    }
}

impl Postman for () {}

/// A server that keeps the way back to each client that offers services.
struct Hosting {
    served: Served,
    peers: Arc<Mutex<Vec<SharedConnection>>>,
}

impl Hosting {
    fn at(net: &Net, builder: ServerBuilder, address: &str) -> Self {
        let peers = Arc::<Mutex<Vec<_>>>::default();
        let kept = peers.clone();
        let hook = move |peer: &Peer, _: &[u8]| {
            kept.lock().unwrap().extend(peer.shared_connection());
            Ok(())
        };
        Self {
            served: net
                .serve_at(builder.service(|_| RallyServer::new(())).on_connect(hook), address),
            peers,
        }
    }

    fn new(net: &Net) -> Self {
        Self::at(net, Server::builder(), &net.address())
    }

    fn next_peer(&self, net: &Net) -> SharedConnection {
        net.until_some(|| self.peers.lock().unwrap().pop())
    }

    /// Connects a client that this thread runs. Returns it, its tally, and the server's way back to it.
    fn connect(
        &self,
        net: &Net,
        services: ServerBuilder,
    ) -> (Connection, Arc<Tally>, SharedConnection) {
        let (options, tally) = offering(net, services);
        (options.connect(self.served.address()).unwrap(), tally, self.next_peer(net))
    }
}

fn offering(net: &Net, services: ServerBuilder) -> (ConnectionBuilder, Arc<Tally>) {
    let (services, tally) = probe::add_to(services.service(|_| RallyServer::new(())));
    (Connection::builder().settings(Settings::new().idle(net.policy)).serve(services), tally)
}

/// Serves until `condition` holds.
fn serve_until(net: &Net, connection: &Connection, condition: impl Fn() -> bool) {
    net.until(|| connection.ping().wait().is_ok() && condition());
}

fn a_handler_calls_its_caller_which_calls_back_again(net: &Net) {
    let hosting = Hosting::new(net);
    let (connection, tally, back) = hosting.connect(net, Server::builder());
    assert_eq!(RallyClient::new(connection.clone()).hit(20).wait().unwrap(), 20);
    assert_eq!(RallyClient::new(back.clone()).hit(21).wait().unwrap(), 21);

    let (ours, theirs, long) =
        (ProbeClient::new(connection), ProbeClient::new(back.clone()), pattern(200_000));
    let calls: Vec<_> =
        (0..4).map(|_| (ours.echo(&long).start(), theirs.echo(&long).start())).collect();
    assert!(calls.into_iter().all(|(a, b)| a.wait().unwrap() == long && b.wait().unwrap() == long));
    (0..50).for_each(|id| ModelClient::new(back.clone()).note(id, &[]).wait().unwrap());
    back.flush().wait().unwrap();
    assert!(tally.ran.lock().unwrap().iter().copied().eq(0..50));
}

fn streams_of_both_sides_run_at_once(net: &Net) {
    let hosting = Hosting::new(net);
    let (connection, _, back) = hosting.connect(net, Server::builder());
    let (ours, theirs) = (ModelClient::new(connection), ModelClient::new(back));
    let ((mut to_server, mut from_server), (mut to_client, mut from_client)) =
        (ours.mirror().wait().unwrap(), theirs.mirror().wait().unwrap());
    for len in [1, 50_000, 0, 200_000] {
        to_server.send(pattern(len)).wait().unwrap();
        to_client.send(pattern(len + 1)).wait().unwrap();
        assert!(from_client.wait_next().unwrap().unwrap() == pattern(len + 1));
        assert!(from_server.wait_next().unwrap().unwrap() == pattern(len));
    }
    to_client.finish().wait().unwrap();
    assert_eq!(from_client.into_iter().map(Result::unwrap).count(), 1);
    fails(theirs.words("fail").wait().unwrap().wait_next().unwrap(), Application, "a bad word");
}

fn deadlines_and_cancellation_reach_a_clients_handlers(net: &Net) {
    let hosting = Hosting::new(net);
    let (connection, tally, back) = hosting.connect(net, Server::builder());
    let (model, probe) = (ModelClient::new(back.clone()), ProbeClient::new(back));
    fails(probe.hold(1).timeout(millis(100)).wait(), TimedOut, "timed out");
    serve_until(net, &connection, || tally.holding.get() == 0);
    let held = (probe.hold(2).start(), model.words("hang").start());
    serve_until(net, &connection, || tally.holding.get() == 2);
    drop(held);
    serve_until(net, &connection, || tally.holding.get() == 0);
}

fn loans_and_exports_work_towards_a_client(net: &Net) {
    let hosting = Hosting::new(net);
    let (connection, tally, back) = hosting.connect(net, Server::builder());
    let (from, [mut here, mut there]) =
        (Memory::from_owner(pattern(300_000)), [(); 2].map(|()| Memory::new(300_000).unwrap()));
    // Both calls have the same id.
    let ours = DiskClient::new(connection.clone())
        .copy(1, from.readable(..).unwrap(), here.writable(..).unwrap())
        .start();
    let theirs = DiskClient::new(back.clone())
        .copy(1, from.readable(..).unwrap(), there.writable(..).unwrap())
        .start();
    assert_eq!((theirs.wait().unwrap(), ours.wait().unwrap()), (Ok(()), Ok(())));
    assert!([&here, &there].iter().all(|copy| copy.get(..).unwrap() == pattern(300_000)));

    let cache = CacheClient::new(back.clone());
    assert_eq!(
        cache
            .load_layers(vec![there.writable(..5000).unwrap()])
            .wait()
            .unwrap()
            .into_iter()
            .count(),
        1
    );
    assert!(there.get(..5000).unwrap() == pattern(5000));
    tally
        .exported
        .lock()
        .unwrap()
        .push(ExportedMemory::new(Memory::from_owner(pattern(700))).unwrap());
    let export = cache.tables().wait().unwrap().unwrap().remove(0);
    back.read(&export, 0, there.writable(..700).unwrap()).wait().unwrap();
    assert!(there.get(..700).unwrap() == pattern(700));
}

fn a_clients_limits_hold_its_server_back(net: &Net) {
    let hosting = Hosting::new(net);
    let (connection, tally, back) =
        hosting.connect(net, Server::builder().call_window(2, 1 << 20).max_streams(1));
    let (model, probe) = (ModelClient::new(back.clone()), ProbeClient::new(back));
    let open = model.mirror().wait().unwrap();
    fails(model.mirror().wait(), Overloaded, "limit of 1 streams");
    drop(open);
    let held = [1, 2].map(|id| probe.hold(id).start());
    fails(probe.add(1, 2).timeout(millis(50)).wait(), TimedOut, "room in the call window");
    serve_until(net, &connection, || tally.ran.lock().unwrap().len() == 2);
    assert!(tally.release(1) && tally.release(2));
    assert_eq!(held.map(|call| call.wait().unwrap()), [1, 2]);
}

fn a_server_fails_only_the_call_whose_answer_has_no_room(net: &Net) {
    let hosting = Hosting::at(net, Server::builder().max_in_flight(100, 100_000), &net.address());
    let (connection, _, back) = hosting.connect(net, Server::builder());
    let _held = ProbeClient::new(connection.clone()).hold_with(1, &pattern(50_000)).start();
    serve_until(net, &connection, || hosting.served.tally.holding.get() == 1);
    let probe = ProbeClient::new(back);
    assert!(fails(probe.produce(500_000).wait(), Overloaded, "").may_have_run());
    fails(
        ModelClient::new(probe.as_ref().clone())
            .count(1, 500_000)
            .wait()
            .unwrap()
            .wait_next()
            .unwrap(),
        Overloaded,
        "",
    );
    assert_eq!(probe.add(1, 2).wait().unwrap(), 3);
}

fn a_server_learns_that_its_peer_has_gone_and_can_send_it_away(net: &Net) {
    let hosting = Hosting::at(net, Server::builder().idle_timeout(millis(20)), &net.address());
    let (connection, tally, back) = hosting.connect(net, Server::builder());
    net.idle(millis(100));
    let held = ProbeClient::new(back.clone()).hold(1).start();
    serve_until(net, &connection, || tally.holding.get() == 1);
    drop(connection);
    block_on(back.closed()).unwrap();
    assert!(fails(held.wait(), Closed, "the client has closed").may_have_run());
    assert!(!fails(back.ping().wait(), Closed, "the client has closed").may_have_run());
    assert_eq!(tally.services.get() + tally.holding.get(), 0);

    let (connection, _, back) = hosting.connect(net, Server::builder());
    drop(back);
    connection.ping().wait().unwrap();
    let (connection, _, back) = hosting.connect(net, Server::builder());
    let closed = back.close();
    connection.closed().wait().unwrap();
    block_on(closed).unwrap();
}

fn a_shared_connection_offers_the_same_services_after_a_reconnect(net: &Net) {
    let (address, (options, tally)) = (net.address(), offering(net, Server::builder()));
    let shared = options.lazy(&address);
    for id in 0..3 {
        let hosting = Hosting::at(net, Server::builder(), &address);
        let back = hosting.next_peer(net);
        ProbeClient::new(back.clone()).record(id, vec![]).wait().unwrap();
        assert_eq!(tally.services.get(), 1);
        hosting.served.shut_down(net, millis(0));
        block_on(back.closed()).unwrap_err();
    }
    assert_eq!(*tally.ran.lock().unwrap(), [0, 1, 2]);
    drop(shared);
    net.until(|| tally.services.get() == 0);
}

fn a_shutdown_lets_calls_to_clients_finish(net: &Net) {
    let (hosting, (options, tally)) = (Hosting::new(net), offering(net, Server::builder()));
    let shared = options.lazy(hosting.served.address());
    let back = hosting.next_peer(net);
    let held = ProbeClient::new(back.clone()).hold(1).start();
    net.until(|| tally.holding.get() == 1);
    hosting.served.begin_shutdown(net, millis(60_000));
    net.until(|| shared.status().address().is_none());
    net.idle(millis(100));
    assert!(tally.release(1));
    assert_eq!(held.wait().unwrap(), 1);
    net.until(|| hosting.served.tally.services.get() == 0);
    block_on(back.closed()).unwrap();
}

fn a_peer_that_cannot_take_part_gives_a_clear_error(net: &Net) {
    let hosting = Hosting::new(net);
    fails(
        RallyClient::connect(hosting.served.address()).unwrap().hit(1).wait(),
        System,
        "offers no services",
    );
    let (options, _) = offering(net, Server::builder());
    let (released, binding) = RawPeer::listen(net);
    fails(
        released.admit(net, &options, &binding),
        Unsupported,
        "cannot call the services of a client",
    );
    let (listening, _) = offering(net, Server::builder().listen("shm://x"));
    fails(listening.connect(hosting.served.address()), InvalidSettings, "remove `listen`");
    fails(
        listening.lazy(hosting.served.address()).ping().wait(),
        InvalidSettings,
        "remove `listen`",
    );
}

fn a_client_gains_nothing_by_serving_a_server_that_does_not_call(net: &Net) {
    let served = net.serve_with(Server::builder().idle_timeout(millis(200)));
    offering(net, Server::builder()).0.connect(served.address()).unwrap().closed().wait().unwrap();

    // Its hello says that it has tables and serves, and it then recalls an export.
    let served = net.serve();
    let liar = RawPeer::connect_saying(
        net,
        served.address(),
        &Settings::new(),
        [&[0xff; 4][..], &[9], &[1; 8]].concat(),
    );
    liar.send(&[&[24, 0, 1, 0, 0, 0x80][..], &[1; 16]].concat());
    net.until(|| liar.turn().is_closed.get());
}

fn a_servers_own_window_bounds_its_calls_to_a_client(net: &Net) {
    let hosting = Hosting::at(net, Server::builder().call_window(1, 1 << 20), &net.address());
    let (_connection, _, back) = hosting.connect(net, Server::builder());
    let probe = ProbeClient::new(back);
    let _held = probe.hold(1).start();
    fails(probe.add(1, 2).timeout(millis(50)).wait(), TimedOut, "room in the call window");
}

fn handles_that_are_dropped_after_a_message_leave_nothing_behind(net: &Net) {
    let served = net.serve_with(Server::builder().service(|_| PostmanServer::new(())));
    let (options, tally) = offering(net, Server::builder());
    let postman = PostmanClient::new(options.connect(served.address()).unwrap());
    let held: Vec<_> = (0..600).map(|_| postman.post().wait().unwrap()).collect();
    serve_until(net, postman.as_ref(), || tally.ran.lock().unwrap().len() == 600);
    // The simulator's own records grow on the same thread.
    assert!(net.is_simulated() || held[599] - held[99] < 50_000, "{} bytes", held[599] - held[99]);
}
