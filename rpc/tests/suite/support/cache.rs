//! A service that moves lists of pages, takes loans in streams, and exports memory. It shares the probe's tally.

use std::hash::{DefaultHasher, Hasher};
use std::ops::Range;
use std::sync::Arc;

use futures::StreamExt;
use spinrpc::{
    Arena, Context, Export, ExportedMemory, Incoming, Memory, Page, Readable, Stream, Writable,
};

use super::probe::Tally;
use super::{Served, pattern};

/// No power of two, so that pages and parts end at different places.
pub const PAGE_BYTES: usize = 5000;

#[spinrpc::service]
pub trait Cache {
    /// Pulls `from` into its own pages, and pushes those to `to`.
    #[idempotent]
    async fn relay(&self, from: Readable, to: Writable) -> Result<(), String>;
    /// The same, after it has noted `id` and waited for its release.
    #[idempotent]
    async fn relay_later(&self, id: u64, from: Readable, to: Writable) -> Result<(), String>;
    /// Pulls `from` into its own pages, and returns their checksum.
    async fn store(&self, from: Readable) -> Result<u64, String>;
    /// Pulls some ranges of `from`, and pushes them to the same ranges of `to`.
    async fn patch(
        &self,
        from: Readable,
        to: Writable,
        ranges: Vec<Range<usize>>,
        len: usize,
    ) -> Result<(), String>;
    /// Pushes all of its pages.
    async fn load(&self, into: Writable);
    /// Pulls `from` again and again.
    async fn drain(&self, from: Readable);
    /// Stores each layer, up to `most` of them, and returns their checksums.
    async fn store_layers(
        &self,
        most: usize,
        layers: Incoming<Readable>,
    ) -> Vec<Result<u64, String>>;
    /// Notes `id`, and waits for its release without reading.
    async fn ignore_layers(&self, id: u64, layers: Incoming<Readable>);
    /// Fills each layer with the pattern of its length, and then gives its number.
    fn load_layers(&self, layers: Vec<Writable>) -> impl Stream<Item = usize>;
    /// Exports what the tally has.
    fn tables(&self, cx: &Context) -> Result<Vec<Export>, String>;
}

pub struct Cacher(pub Arc<Tally>);

fn describe(error: spinrpc::Error) -> String {
    format!("{:?}: {error}", error.kind())
}

pub fn checksum(bytes: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes);
    hasher.finish()
}

/// An arena whose free pages are in no order, so that hardly any two of a list are neighbours.
pub fn scattered(memory: Memory, page_size: usize) -> Arena {
    let arena = Arena::new(memory, page_size).unwrap();
    let mut pages = arena.try_take(arena.pages()).unwrap();
    fastrand::Rng::with_seed(7).shuffle(&mut pages);
    arena
}

pub fn arena(pages: usize) -> Arena {
    scattered(Memory::new(pages * PAGE_BYTES).unwrap(), PAGE_BYTES)
}

/// Takes pages that hold the [`pattern`] of their length.
pub fn filled(arena: &Arena, count: usize) -> Vec<Page> {
    let (mut pages, bytes) = (arena.try_take(count).unwrap(), pattern(count * arena.page_size()));
    for (page, bytes) in pages.iter_mut().zip(bytes.chunks(arena.page_size())) {
        page.get_mut().unwrap().copy_from_slice(bytes);
    }
    pages
}

#[track_caller]
pub fn contents(pages: &[Page]) -> Vec<u8> {
    pages.iter().map(|page| page.get().unwrap()).collect::<Vec<_>>().concat()
}

impl Served {
    /// Gives the cache service its pages.
    pub fn with_arena(self, arena: Arena) -> Self {
        self.tally.arena.set(arena).unwrap();
        self
    }

    /// Adds to what the cache service exports.
    pub fn export(&self, memory: Memory) -> ExportedMemory {
        let exported = ExportedMemory::new(memory).unwrap();
        self.tally.exported.lock().unwrap().push(exported.clone());
        exported
    }

    pub fn cache(&self) -> CacheClient {
        CacheClient::new(self.client().as_ref().clone())
    }
}

impl Cacher {
    async fn take(&self, len: usize) -> spinrpc::Result<Vec<Page>> {
        let arena = self.0.arena.get().expect("the test has given the server an arena");
        arena.take(len.div_ceil(arena.page_size())).await
    }

    async fn pull(&self, from: &Readable) -> spinrpc::Result<Vec<Page>> {
        let mut pages = self.take(from.len()).await?;
        from.pull(0, Writable::from_pages(&mut pages)?.truncated(from.len())).await?;
        assert!(
            !pages.iter().any(Page::is_lent),
            "a transfer that has ended still holds its pages"
        );
        Ok(pages)
    }
}

impl Cache for Cacher {
    async fn relay(&self, from: Readable, to: Writable) -> Result<(), String> {
        let pages = self.pull(&from).await.map_err(describe)?;
        to.push(0, Readable::from_pages(&pages).unwrap().truncated(from.len()))
            .await
            .map_err(describe)
    }

    async fn relay_later(&self, id: u64, from: Readable, to: Writable) -> Result<(), String> {
        self.0.hold(id).await;
        self.relay(from, to).await
    }

    async fn store(&self, from: Readable) -> Result<u64, String> {
        Ok(checksum(&contents(&self.pull(&from).await.map_err(describe)?)[..from.len()]))
    }

    async fn patch(
        &self,
        from: Readable,
        to: Writable,
        ranges: Vec<Range<usize>>,
        len: usize,
    ) -> Result<(), String> {
        let mut pages = self.take(len).await.map_err(describe)?;
        from.pull_ranges(ranges.clone(), Writable::from_pages(&mut pages).unwrap().truncated(len))
            .await
            .map_err(describe)?;
        to.push_ranges(ranges, Readable::from_pages(&pages).unwrap().truncated(len))
            .await
            .map_err(describe)
    }

    async fn load(&self, into: Writable) {
        let pages = self.take(into.len()).await.unwrap();
        let _ = into.push(0, Readable::from_pages(&pages).unwrap()).await;
    }

    async fn drain(&self, from: Readable) {
        let _holding = self.0.holding();
        while self.pull(&from).await.is_ok() {
            self.0.produced.add(1);
        }
    }

    async fn store_layers(
        &self,
        most: usize,
        mut layers: Incoming<Readable>,
    ) -> Vec<Result<u64, String>> {
        let mut checksums = Vec::new();
        while checksums.len() < most
            && let Some(Ok(layer)) = layers.recv().await
        {
            checksums.push(self.store(layer).await);
        }
        checksums
    }

    async fn ignore_layers(&self, id: u64, _layers: Incoming<Readable>) {
        self.0.hold(id).await;
    }

    fn load_layers(&self, layers: Vec<Writable>) -> impl Stream<Item = usize> {
        futures::stream::iter(layers).enumerate().then(|(number, layer)| async move {
            layer
                .push(0, Memory::from_owner(pattern(layer.len())).readable(..).unwrap())
                .await
                .unwrap();
            number
        })
    }

    fn tables(&self, cx: &Context) -> Result<Vec<Export>, String> {
        self.0
            .exported
            .lock()
            .unwrap()
            .iter()
            .map(|table| table.export(cx).map_err(describe))
            .collect()
    }
}
