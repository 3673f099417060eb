//! Where and when the handshake runs, and what may happen before its end.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use spinrpc::rustls::ClientConfig;
use spinrpc::rustls::server::{
    ClientHello, ProducesTickets, ResolvesServerCert, StoresServerSessions,
};
use spinrpc::rustls::sign::CertifiedKey;
use spinrpc::simulation::{Cluster, check};
use spinrpc::{Connection, ErrorKind, Settings, now, sleep};
use spinrpc_transport::{Event, Events, Hub, Listener};

use crate::pki::Ca;
use crate::{VaultClient, fails, vault};

/// Notes the threads that it is asked on, panics for the name `panic`, and has nothing for `absent`.
#[derive(Debug)]
struct Watcher(Arc<dyn ResolvesServerCert>, Mutex<Vec<String>>);

impl ResolvesServerCert for Watcher {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        assert_ne!(hello.server_name(), Some("panic"));
        if hello.server_name() == Some("absent") {
            return None;
        }
        self.1.lock().unwrap().push(std::thread::current().name().unwrap().into());
        self.0.resolve(hello)
    }
}

#[test]
fn signatures_run_on_the_control_thread_and_the_hook_sees_the_certificate() {
    let ca = Ca::new("ca");
    let (ours, mut config) = (ca.issue(&["client"]), ca.server(&ca.issue(&["127.0.0.1"])));
    let (watcher, chain) =
        (Arc::new(Watcher(config.cert_resolver, Mutex::default())), ours.chain());
    config.cert_resolver = watcher.clone();
    let builder = vault().on_connect(move |peer, hello| {
        if (peer.certificates(), hello) == (&chain, b"token") { Ok(()) } else { Err("who?".into()) }
    });
    let server = builder.tls(config).listen("tcp://127.0.0.1:0?idle=sleep").start().unwrap();
    let connect = |identity, query| {
        Connection::builder()
            .tls(ca.client(identity))
            .hello("token")
            .connect(format!("{}{query}", server.addresses()[0]))
    };
    fails(connect(&ours, "?tls_name=panic"), ErrorKind::Tls, "InternalError");
    fails(connect(&ours, "?tls_name=absent"), ErrorKind::Tls, "no certificate for this name");
    connect(&ours, "").unwrap();
    fails(connect(&ca.issue(&["other"]), ""), ErrorKind::Refused, "who?");
    assert_eq!(*watcher.1.lock().unwrap(), ["spinrpc-control"; 2]);
}

/// Stands for both of a server's ways to resume a session, and notes each use.
#[derive(Debug, Default)]
struct Resumer(Mutex<Vec<&'static str>>);

impl Resumer {
    fn note(&self, usage: &'static str) -> Option<Vec<u8>> {
        self.0.lock().unwrap().push(usage);
        None
    }
}

impl ProducesTickets for Resumer {
    fn enabled(&self) -> bool {
        true
    }

    fn lifetime(&self) -> u32 {
        60
    }

    fn encrypt(&self, _: &[u8]) -> Option<Vec<u8>> {
        self.note("a ticket was made")
    }

    fn decrypt(&self, _: &[u8]) -> Option<Vec<u8>> {
        self.note("a ticket was read")
    }
}

impl StoresServerSessions for Resumer {
    fn put(&self, _: Vec<u8>, _: Vec<u8>) -> bool {
        self.note("a session was stored").is_some()
    }

    fn get(&self, _: &[u8]) -> Option<Vec<u8>> {
        self.note("a session was looked up")
    }

    fn take(&self, key: &[u8]) -> Option<Vec<u8>> {
        self.get(key)
    }

    fn can_cache(&self) -> bool {
        true
    }
}

#[test]
fn a_server_keeps_nothing_to_resume_even_if_its_configuration_would() {
    let ca = Ca::new("ca");
    let identity = ca.issue(&["127.0.0.1"]);
    for has_ticketer in [false, true] {
        let (resumer, mut config) = (Arc::<Resumer>::default(), ca.server(&identity));
        (config.session_storage, config.send_tls13_tickets) = (resumer.clone(), 2);
        if has_ticketer {
            config.ticketer = resumer.clone();
        }
        let server = vault().tls(config).listen("tcp://127.0.0.1:0?idle=sleep").start().unwrap();
        let builder = Connection::builder().tls(ca.client(&identity));
        for _ in 0..2 {
            let client = VaultClient::new(builder.connect(&server.addresses()[0]).unwrap());
            assert_eq!(client.echo("hi".into()).wait().unwrap(), "hi");
        }
        assert_eq!(*resumer.0.lock().unwrap(), [""; 0]);
    }
}

#[test]
fn a_handshake_that_stalls_holds_a_place_until_the_connect_timeout() {
    let ca = Ca::new("ca");
    let identity = ca.issue(&["test"]);
    check(0..5, |cluster| {
        let builder = vault().tls(ca.server(&identity)).max_handshakes(1).on_connect(|_, _| Ok(()));
        let server = builder.listen("rdma://0.0.0.0:1?connect_timeout=1s").start()?;
        let (options, slow) =
            (Connection::builder().tls(ca.client(&identity)), cluster.host("slow"));
        cluster.delay(&slow, &cluster.host("test"), Duration::from_millis(10));
        let theirs = options.clone();
        slow.spawn(move || Ok(theirs.connect("rdma://test:1").is_ok()));
        sleep(Duration::from_millis(35)).wait();
        slow.freeze();
        sleep(Duration::from_millis(500)).wait();
        fails(options.connect("rdma://test:1"), ErrorKind::ServerFull, "handshakes");
        assert_eq!(server.stats()[0].connections, 0);
        sleep(Duration::from_millis(600)).wait();
        Ok(VaultClient::new(options.connect("rdma://test:1")?).whoami().wait().map(drop)?)
    });
}

/// Starts a client of `rdma://test:1` that is frozen `after` that long. Each of its packets takes 10 ms.
fn stall(cluster: &Cluster, config: ClientConfig, after: Duration) {
    let (slow, settings) = (cluster.host("slow"), Settings::new().tls_client(config));
    cluster.delay(&slow, &cluster.host("test"), Duration::from_millis(10));
    slow.spawn(move || {
        Ok(spinrpc_transport::Connection::connect_with("rdma://test:1", &settings).is_ok())
    });
    cluster.host("test").spawn(move || {
        sleep(after).wait();
        slow.freeze();
        Ok(())
    });
}

#[test]
fn a_client_that_stalls_at_any_step_neither_keeps_a_hub_from_ending_nor_is_accepted_dead() {
    let ca = Ca::new("ca");
    let identity = ca.issue(&["test"]);
    let settings = Settings::new().tls_server(ca.server(&identity));
    for after in (5..120).step_by(10).map(Duration::from_millis) {
        check(0..1, |cluster| {
            let mut hub = Hub::with_settings(&settings)?;
            hub.listen("rdma://0.0.0.0:1")?;
            stall(cluster, ca.client(&identity), after);
            Ok(hub.wait(&mut Events::new(), Some(Duration::from_millis(200)))?)
        });
        check(0..1, |cluster| {
            let listener = Listener::bind_with(
                "rdma://0.0.0.0:1?connect_timeout=1s&keep_alive=60s",
                &settings,
            )?;
            stall(cluster, ca.client(&identity), after);
            sleep(Duration::from_secs(2)).wait();
            if let Some(Err(error)) = listener.try_accept()?.map(|mut ours| ours.try_recv()) {
                assert_eq!(error.kind(), ErrorKind::Closed);
            }
            Ok(())
        });
    }
}

#[test]
fn a_client_that_has_failed_and_stays_keeps_its_place_among_the_handshakes() {
    let ca = Ca::new("ca");
    let (identity, stranger) = (ca.issue(&["test"]), Ca::new("other").issue(&["test"]));
    let was_full = Mutex::new(Vec::new());
    for after in (25..120).step_by(10).map(Duration::from_millis) {
        check(0..1, |cluster| {
            let _server = vault()
                .tls(ca.server(&identity))
                .max_handshakes(1)
                .listen("rdma://0.0.0.0:1")
                .start()?;
            let (options, slow) =
                (Connection::builder().tls(ca.client(&stranger)), cluster.host("slow"));
            cluster.delay(&slow, &cluster.host("test"), Duration::from_millis(10));
            let (stays, gone) = std::sync::mpsc::channel::<()>();
            slow.spawn(move || {
                fails(options.connect("rdma://test:1"), ErrorKind::Tls, "unknown CA");
                Ok(stays.send(())?)
            });
            sleep(after).wait();
            slow.freeze();
            sleep(Duration::from_millis(200)).wait();
            let second = Connection::builder().tls(ca.client(&identity)).connect("rdma://test:1");
            was_full.lock().unwrap().push((
                gone.try_recv().is_ok(),
                second.is_err_and(|error| error.kind() == ErrorKind::ServerFull),
            ));
            Ok(())
        });
    }
    let was_full = was_full.into_inner().unwrap();
    assert!(was_full.iter().all(|(has_left, was_full)| has_left != was_full), "{was_full:?}");
}

#[test]
fn a_connect_ends_at_its_timeout_if_the_servers_worker_does_not_run() {
    let ca = Ca::new("ca");
    let identity = ca.issue(&["test"]);
    check(0..5, |_| {
        let (_unattended, start) =
            (vault().tls(ca.server(&identity)).listen("rdma://0.0.0.0:1").embed()?, now());
        let connected = Connection::builder()
            .tls(ca.client(&identity))
            .connect("rdma://test:1?connect_timeout=2s");
        fails(connected, ErrorKind::TimedOut, "TLS handshake");
        assert!((now() - start).abs_diff(Duration::from_secs(2)) < Duration::from_millis(1));
        Ok(())
    });
}

#[test]
fn a_pool_checks_the_members_of_a_name_against_that_name() {
    let ca = Ca::new("ca");
    let identity = ca.issue(&["vaults.example"]);
    check(0..3, |cluster| {
        let _server = vault().tls(ca.server(&identity)).listen("rdma://0.0.0.0:1").start()?;
        cluster.set_dns_name("vaults.example", [&cluster.host("test")]);
        let pool = Connection::builder().tls(ca.client(&identity)).pool([""; 0])?;
        pool.follow("rdma://vaults.example:1", Duration::from_secs(1))?;
        Ok(VaultClient::new(pool).whoami().wait().map(drop)?)
    });
}

#[test]
fn a_hub_hears_only_of_clients_that_have_passed_and_both_sides_see_certificates() {
    let ca = Ca::new("ca");
    let (identity, stranger) = (ca.issue(&["test"]), Ca::new("other").issue(&["test"]));
    check(0..5, |cluster| {
        let (mut hub, mut events) =
            (Hub::with_settings(&Settings::new().tls_server(ca.server(&identity)))?, Events::new());
        hub.listen("rdma://0.0.0.0:1")?;
        let clients =
            [&stranger, &identity].map(|identity| Settings::new().tls_client(ca.client(identity)));
        let client = cluster.host("client").spawn(move || {
            let [refused, admitted] = clients.map(|settings| {
                spinrpc_transport::Connection::connect_with("rdma://test:1", &settings)
            });
            fails(refused, ErrorKind::Tls, "unknown CA");
            Ok(admitted?.certificates().to_vec())
        });
        hub.wait(&mut events, None)?;
        let Some(Event::Accepted(peer)) = events.iter().next() else { panic!("{events:?}") };
        assert_eq!(hub.certificates(peer), identity.chain());
        hub.wait(&mut events, None)?;
        assert_eq!(client.join()?, identity.chain());
        Ok(())
    });
}

#[test]
fn keys_are_renewed_under_load_without_a_lost_message() {
    let ca = Ca::new("ca");
    let identity = ca.issue(&["localhost"]);
    let settings =
        Settings::new().tls_client(ca.client(&identity)).tls_server(ca.server(&identity));
    let listener =
        Listener::bind_with(format!("shm://tls-renewal-{}", std::process::id()), &settings)
            .unwrap();
    let mut client =
        spinrpc_transport::Connection::connect_with(listener.address(), &settings).unwrap();
    let mut server = listener.accept().unwrap();
    // Each is a packet, and each direction renews its key after 2²⁰ of those. The credits put the two out of step.
    for number in 0..(1_u32 << 20) + 1000 {
        client.send(&number.to_le_bytes()).unwrap();
        if number % 16 == 15 {
            (number - 15..=number)
                .for_each(|sent| assert_eq!(*server.recv().unwrap(), sent.to_le_bytes()));
            assert_eq!(server.try_recv().unwrap(), None);
        }
    }
}
