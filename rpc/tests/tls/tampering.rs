//! What someone on the wire can read, and what comes of their changes.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use spinrpc::simulation::{self, Cluster, run};
use spinrpc::{Connection, ErrorKind, Memory, Settings};
use spinrpc_transport::Listener;

use crate::pki::Ca;
use crate::{VaultClient, has, vault};

const SECRET: &str = "the combination is 12345";

fn mutual() -> Settings {
    let ca = Ca::new("ca");
    let identity = ca.issue(&["server", "127.0.0.1", "a-name-in-the-certificate"]);
    Settings::new().tls_client(ca.client(&identity)).tls_server(ca.server(&identity))
}

/// Sends the secret in a hello, a call and a loan over TCP, and returns all that has passed a proxy.
fn capture(client: Settings, server: Settings) -> Vec<u8> {
    let server = vault()
        .settings(server)
        .on_connect(|_, _| Ok(()))
        .listen("tcp://127.0.0.1:0?idle=sleep")
        .start()
        .unwrap();
    let (proxy, target) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), server.addresses()[0].socket_addr().unwrap());
    let address = format!("tcp://{}?idle=sleep", proxy.local_addr().unwrap());
    let relay = |mut from: &TcpStream, mut to: &TcpStream| {
        let (mut all, mut buffer) = (Vec::new(), [0; 4096]);
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            all.extend(&buffer[..count]);
            let _ = to.write_all(&buffer[..count]);
        }
        let _ = to.shutdown(Shutdown::Write);
        all
    };
    let captured = thread::spawn(move || {
        let (near, far) = (proxy.accept().unwrap().0, TcpStream::connect(target).unwrap());
        thread::scope(|scope| {
            let up = scope.spawn(|| relay(&near, &far));
            [relay(&far, &near), up.join().unwrap()].concat()
        })
    });
    let vault = VaultClient::new(
        Connection::builder().settings(client).hello(SECRET).connect(address).unwrap(),
    );
    assert_eq!(vault.echo(SECRET.into()).wait().unwrap(), SECRET);
    let memory = Memory::from_owner(b"lent bytes, ".repeat(5000));
    assert_eq!(vault.pull(memory.readable(..).unwrap()).wait().unwrap(), memory.get(..).unwrap());
    drop(vault);
    captured.join().unwrap()
}

#[test]
fn a_capture_has_no_plaintext_unless_both_sides_let_loans_bypass_the_cipher() {
    let (tls, bypass) =
        (mutual(), |settings: &Settings| settings.clone().unencrypted_transfers(true));
    let seen = |client, server| {
        let bytes = capture(client, server);
        [SECRET, "lent bytes, lent", "a-name-in-the"].map(|part| has(&bytes, part.as_bytes()))
    };
    assert_eq!(seen(Settings::new(), Settings::new()), [true, true, false]);
    assert_eq!(seen(tls.clone(), tls.clone()), [false; 3]);
    assert_eq!(seen(bypass(&tls), tls.clone()), [false; 3]);
    assert_eq!(seen(tls.clone(), bypass(&tls)), [false; 3]);
    assert_eq!(seen(bypass(&tls), bypass(&tls)), [false, true, false]);
}

/// Connects, has three messages echoed, and closes. A wrong message is a panic. It returns the errors of both sides.
fn converse(cluster: &Cluster, settings: &Settings) -> simulation::Result<Vec<ErrorKind>> {
    // The small window makes credit-only packets part of it.
    let settings = settings.clone().window(2).slot_size(400);
    let (theirs, errors) = (settings.clone(), Arc::new(Mutex::new(Vec::new())));
    let (server, seen) = (cluster.host("server"), errors.clone());
    server.start(move |_| {
        let listener = Listener::bind_with("rdma://0.0.0.0:1", &theirs)?;
        let mut connection = listener.accept()?;
        let mut echo = || {
            (0..).try_for_each(|number| {
                connection.recv().and_then(|bytes| connection.send(&check(number, &bytes)))
            })
        };
        let end = echo().unwrap_err().kind();
        seen.lock().unwrap().extend((end != ErrorKind::Closed).then_some(end));
        Ok(listener)
    });
    let talk = || {
        let mut connection =
            spinrpc_transport::Connection::connect_with("rdma://server:1?timeout=1s", &settings)?;
        for number in 0..3 {
            connection.send(&[number; 8])?;
            check(number, &connection.recv()?);
        }
        connection.close()
    };
    let ours = talk().err().map(|error| error.kind());
    spinrpc::sleep(std::time::Duration::from_millis(10)).wait();
    Ok(ours.into_iter().chain(errors.lock().unwrap().clone()).collect())
}

fn check(number: u8, bytes: &[u8]) -> Vec<u8> {
    assert_eq!(bytes, [number; 8], "a wrong message was delivered");
    bytes.into()
}

/// The errors of a conversation whose greetings and packets all pass through `tamperer`, with their numbers.
fn errors_under(
    settings: &Settings,
    mut tamperer: impl FnMut(usize, Vec<u8>) -> Vec<Vec<u8>> + Send + 'static,
) -> Vec<ErrorKind> {
    let (mut errors, mut numbers) = (Vec::new(), 0..);
    let report = run(1, |cluster| {
        cluster.with_simulator(|sim| {
            sim.tamper(move |bytes| tamperer(numbers.next().unwrap(), bytes))
        });
        converse(cluster, settings).map(|found| errors = found)
    });
    assert_eq!(report.failure(), None, "{report}");
    errors
}

/// One seed gives one conversation, but for the random numbers of TLS.
fn record(settings: &Settings) -> Vec<Vec<u8>> {
    let recording = Arc::new(Mutex::new(Vec::new()));
    let ours = recording.clone();
    let errors = errors_under(settings, move |_, bytes| {
        ours.lock().unwrap().push(bytes.clone());
        vec![bytes]
    });
    assert_eq!(errors, []);
    recording.lock().unwrap().clone()
}

/// Without `SLOW=1` it flips one bit of each byte, and not all eight.
#[test]
fn every_flipped_bit_of_a_conversation_is_refused() {
    let (settings, is_slow) = (mutual(), std::env::var_os("SLOW").is_some());
    let (recording, mut flips) = (record(&settings), 0);
    for (victim, packet) in recording.iter().enumerate() {
        for bit in (0..8 * packet.len()).filter(|bit| is_slow || bit % 8 == bit / 8 % 8) {
            let errors = errors_under(&settings, move |number, mut bytes| {
                if number == victim {
                    bytes[bit / 8] ^= 1 << (bit % 8);
                }
                vec![bytes]
            });
            assert!(!errors.is_empty(), "bit {bit} of packet {victim}, {packet:?}, went unnoticed");
            flips += 1;
        }
    }
    println!("{flips} flips in {} greetings and packets were refused", recording.len());
    assert!(flips > 1500);
}

#[test]
fn a_sealed_packet_that_is_changed_cut_replayed_or_replaced_by_a_goodbye_has_an_error_of_its_own() {
    let settings = mutual();
    let recording = record(&settings);
    // The client's first message: a header, a frame's prefix, eight bytes and a tag.
    let victim = recording.iter().position(|packet| packet.len() == 6 + 3 + 8 + 16).unwrap();
    type Attack = fn(Vec<u8>) -> Vec<Vec<u8>>;
    let attacks: [Attack; 4] = [
        |bytes| vec![[&bytes[..10], &[!bytes[10]], &bytes[11..]].concat()],
        |bytes| vec![bytes[..bytes.len() - 1].into()],
        |bytes| vec![bytes.clone(), bytes],
        |bytes| vec![[&[0, 0x80], &bytes[2..6]].concat()],
    ];
    for attack in attacks {
        let errors =
            errors_under(
                &settings,
                move |number, bytes| if number == victim { attack(bytes) } else { vec![bytes] },
            );
        assert!(errors.contains(&ErrorKind::Tampered), "{errors:?}");
    }
}

#[test]
fn a_sealed_packet_that_is_dropped_or_overtaken_has_that_error_too() {
    let settings = mutual();
    for is_reordered in [false, true] {
        simulation::check(0..1, |cluster| {
            let listener = Listener::bind_with("rdma://0.0.0.0:1", &settings)?;
            let mut client = spinrpc_transport::Connection::connect_with(
                "rdma://test:1?tls_name=server",
                &settings,
            )?;
            let (mut server, mut held) = (listener.accept()?, None);
            let tamperer = move |bytes| match held.take() {
                None => Vec::from_iter(held.replace(bytes)),
                Some(first) => [bytes].into_iter().chain(is_reordered.then_some(first)).collect(),
            };
            cluster.with_simulator(|sim| sim.tamper(tamperer));
            client.send(b"first").and_then(|()| client.send(b"second"))?;
            crate::fails(server.recv(), ErrorKind::Tampered, "dropped or reordered");
            Ok(())
        });
    }
}
