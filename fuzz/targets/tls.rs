//! Edits the packets of a conversation with TLS, in the simulator. Nothing may panic or hang, and no wrong message
//! may arrive. The input is edits: a packet's number, what to do, an offset, a length, and that many bytes.

#![no_main]

use std::sync::LazyLock;

use spinrpc::{Settings, simulation};
use spinrpc_transport::{Connection, Listener};

#[path = "../../rpc/tests/suite/support/pki.rs"]
mod pki;

static SETTINGS: LazyLock<Settings> = LazyLock::new(|| {
    let ca = pki::Ca::new("ca");
    let identity = ca.issue(&["test"]);
    let limit = std::time::Duration::from_millis(20);
    let settings =
        Settings::new().window(4).slot_size(250).connect_timeout(limit).close_timeout(limit);
    settings.tls_client(ca.client(&identity)).tls_server(ca.server(&identity))
});

fn edit(mut edits: &[u8], number: u8, mut packet: Vec<u8>) -> Vec<Vec<u8>> {
    let mut copies = 1;
    while let [victim, action, offset, len, rest @ ..] = edits {
        let (bytes, at) =
            (&rest[..rest.len().min((*len).into())], packet.len().min((*offset).into()));
        edits = &rest[bytes.len()..];
        match (victim % 32 == number, action % 4) {
            (false, _) => {}
            (true, 0) => {
                packet[at..].iter_mut().zip(bytes).for_each(|(ours, theirs)| *ours ^= theirs)
            }
            (true, 1) => _ = packet.splice(at.., bytes.iter().copied()),
            // A well-formed frame of the handshake, with other contents.
            (true, 2) => {
                _ = packet.splice(
                    packet.len().min(6)..,
                    [bytes.len() as u8, 0, 0x80].iter().chain(bytes).copied(),
                )
            }
            (true, _) => copies = usize::from(offset % 3),
        }
    }
    // The first two are greetings, which have less room.
    packet.truncate(if number < 2 { 56 } else { 250 });
    vec![packet; if number < 2 { 1 } else { copies }]
}

libfuzzer_sys::fuzz_target!(|edits: &[u8]| {
    let (edits, mut count) = (edits.to_vec(), 0_u8);
    let report = simulation::run(1, |cluster| {
        let tamperer = move |packet| {
            count = count.saturating_add(1);
            edit(&edits, count - 1, packet)
        };
        cluster.with_simulator(|sim| sim.tamper(tamperer));
        let listener = Listener::bind_with("rdma://0.0.0.0:1", &SETTINGS)?;
        let _ = Connection::connect_with("rdma://test:1?timeout=20ms", &SETTINGS).and_then(
            |mut client| {
                client.send(b"message")?;
                spinrpc::sleep(std::time::Duration::from_millis(2)).wait();
                let Some(mut server) = listener.try_accept()? else { return Ok(()) };
                server.try_recv()?.inspect(|message| assert_eq!(*message, "message"));
                Ok(())
            },
        );
        Ok(())
    });
    assert_eq!(report.failure(), None, "{report}");
});
