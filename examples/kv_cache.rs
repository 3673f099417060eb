//! Moves a KV cache from a prefill engine to a decode engine: `cargo run --release --example kv_cache [ADDRESS]`.
//!
//! A request's cache is scattered pages of one arena. Each layer is sent as soon as it is computed, and compute goes
//! on in the other pages meanwhile. The second request is cancelled midway, and loses no page on either side.

use std::cell::RefCell;
use std::collections::HashMap;
use std::env;

use spinrpc::{Arena, Incoming, Memory, Page, Readable, Result, Server, Writable};

const PAGE_BYTES: usize = 16 << 10;
const LAYERS: usize = 8;
const PAGES_PER_LAYER: usize = 32;

#[spinrpc::service]
trait Decoder {
    /// Takes a request's layers in order, and returns the sum of their bytes.
    async fn admit(&self, request: u64, layers: Incoming<Readable>) -> Result<u64, String>;
    /// Frees the pages of a request that has been decoded.
    fn retire(&self, request: u64);
}

struct Engine {
    arena: Arena,
    caches: RefCell<HashMap<u64, Vec<Page>>>,
}

fn sum(pages: &[Page]) -> Result<u64> {
    pages.iter().map(|page| Ok(page.get()?.iter().copied().map(u64::from).sum::<u64>())).sum()
}

impl Engine {
    /// If the client cancels, this is dropped wherever it waits. Each page then returns to the arena once the
    /// device has finished with it.
    async fn receive(&self, request: u64, mut layers: Incoming<Readable>) -> Result<u64> {
        let mut cache = Vec::new();
        while let Some(layer) = layers.recv().await.transpose()? {
            let mut pages = self.arena.take(layer.len() / PAGE_BYTES).await?;
            layer.pull(0, Writable::from_pages(&mut pages)?).await?;
            cache.append(&mut pages);
        }
        let checksum = sum(&cache)?;
        self.caches.borrow_mut().insert(request, cache);
        Ok(checksum)
    }
}

impl Decoder for Engine {
    async fn admit(&self, request: u64, layers: Incoming<Readable>) -> Result<u64, String> {
        self.receive(request, layers).await.map_err(|error| error.to_string())
    }

    fn retire(&self, request: u64) {
        self.caches.borrow_mut().remove(&request);
    }
}

/// The two engines trust each other, so their pages go under a lasting key, and cost no bind.
fn new_arena() -> Result<Arena> {
    let memory = Memory::new(LAYERS * PAGES_PER_LAYER * PAGE_BYTES)?.with_lasting_key();
    memory.register()?;
    Arena::new(memory, PAGE_BYTES)
}

/// Stands in for the model.
fn compute_layer(arena: &Arena, layer: usize) -> Result<Vec<Page>> {
    let mut pages = arena.take(PAGES_PER_LAYER).wait()?;
    for page in &mut pages {
        let byte = (layer + page.index()) as u8;
        page.get_mut()?.fill(byte);
    }
    Ok(pages)
}

fn main() -> Result<()> {
    let (ours, theirs) = (new_arena()?, new_arena()?);
    let arena = theirs.clone();
    let server = Server::builder()
        .service(move |_| {
            DecoderServer::new(Engine { arena: arena.clone(), caches: RefCell::default() })
        })
        .listen(env::args().nth(1).unwrap_or("shm://kv-cache".into()))
        .start()?;
    let decoder = DecoderClient::connect(&server.addresses()[0])?;

    for (request, cancel_at) in [(1, None), (2, Some(LAYERS / 2))] {
        let ((mut layers, mut admitted), mut checksum) = (decoder.admit(request).wait()?, 0);
        for layer in 0..cancel_at.unwrap_or(LAYERS) {
            let pages = compute_layer(&ours, layer)?;
            checksum += sum(&pages)?;
            // The pages are dropped here, and become free when the decoder has pulled them.
            layers.send(Readable::from_pages(&pages)?).wait()?;
        }
        if let Some(layer) = cancel_at {
            drop((layers, admitted));
            println!("request {request}: cancelled after {layer} layers");
        } else {
            layers.finish().wait()?;
            assert_eq!(admitted.wait()?, Ok(checksum));
            println!("request {request}: moved {LAYERS} layers of {PAGES_PER_LAYER} pages");
            decoder.retire(request).wait()?;
        }
    }

    for (name, arena) in [("prefill", ours), ("decode", theirs)] {
        let free = arena.take(arena.pages()).wait()?.len();
        println!("the {name} engine has all of its {free} pages back");
    }
    Ok(())
}
