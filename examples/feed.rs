//! One producer and eight consumers, without RPC: `cargo run --release --example feed [ADDRESS]`.
//!
//! One consumer is slow. Its backlog is bounded, and it skips the ticks that have no room. The others get them all.

use std::collections::BTreeMap;
use std::thread;
use std::time::Duration;

use spinrpc_transport::{
    Address, Connection, ErrorKind, Event, Events, Hub, Idle, PeerId, Result, Settings,
};

const CONSUMERS: usize = 8;
const TICKS: u64 = 5000;
const TICK_BYTES: usize = 256;

/// Returns how many ticks it got.
fn consume(address: Address, is_slow: bool) -> Result<u64> {
    let mut feed = Connection::connect_with(address, &Settings::new().idle(Idle::SLEEP).window(4))?;
    feed.send(if is_slow { b"latest" } else { b"all" })?;
    let (mut count, mut last) = (0, 0);
    loop {
        match feed.recv_with(|tick| tick.first_chunk().copied().map(u64::from_le_bytes)) {
            Ok(tick) => {
                assert!(tick > Some(last), "ticks come in order");
                (count, last) = (count + 1, tick.unwrap_or(last));
            }
            Err(error) if error.kind() == ErrorKind::Closed => return Ok(count),
            Err(error) => return Err(error),
        }
        if is_slow {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

fn produce(mut hub: Hub) -> Result<()> {
    // Each consumer, and whether it wants every tick.
    let (mut events, mut consumers) = (Events::new(), BTreeMap::<PeerId, bool>::new());
    while consumers.len() < CONSUMERS {
        hub.wait(&mut events, None)?;
        for event in events.iter() {
            if let Event::Message(peer, wish) = event {
                consumers.insert(peer, wish == b"all");
            }
        }
    }

    for tick in 1..=TICKS {
        let encode = |room: &mut [u8]| room[..8].copy_from_slice(&tick.to_le_bytes());
        for (&peer, &wants_all) in &consumers {
            while !hub.try_queue_with(peer, TICK_BYTES, encode)? && wants_all {
                hub.wait(&mut events, None)?;
            }
        }
        if tick % 16 == 0 {
            hub.poll(&mut events)?;
        }
    }
    println!(
        "the longest backlog at the end: {:?} bytes",
        consumers.keys().map(|peer| hub.backlog(*peer)).max()
    );
    Ok(()) // Dropping the hub delivers the backlogs.
}

fn main() -> Result<()> {
    let mut hub = Hub::with_settings(&Settings::new().idle(Idle::SLEEP))?;
    hub.set_max_backlog(32 << 10);
    let address = hub.listen(std::env::args().nth(1).unwrap_or("shm://feed".into()))?;
    let start = |number| {
        let address = address.clone();
        thread::spawn(move || consume(address, number == 0))
    };
    let consumers: Vec<_> = (0..CONSUMERS).map(start).collect();
    produce(hub)?;
    for (number, consumer) in consumers.into_iter().enumerate() {
        let count = consumer.join().expect("a consumer does not panic")?;
        println!("consumer {number} got {count} of {TICKS} ticks");
        assert!(number == 0 || count == TICKS);
    }
    Ok(())
}
