//! Lists of scattered pages between two processes, against what the kernel does with the same pages.
//!
//! In each call the server takes pages of its own arena, and moves a client's list to or from them.

use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Instant;
use std::{process, thread};

use spinrpc::{Arena, Memory, Page, Readable, Server, Writable};
use spinrpc_benches::{Peer, is_bench, median, shm_address};

const PAGE_BYTES: usize = 16 << 10;
const THREADS: usize = 4;

/// The most buffers in one system call: `IOV_MAX`.
const BATCH: usize = 1024;

#[spinrpc::service]
trait Pages {
    /// Pulls the list, and returns the last byte.
    async fn store(&self, from: Readable) -> u8;
    async fn load(&self, into: Writable);
    /// Copies from or to these pages of the client, with `process_vm_readv` or `_writev`.
    fn copy(&self, client: u32, addresses: Vec<usize>, is_store: bool);
    /// Receives or sends this many pages on a socket of its own.
    fn stream(&self, client: SocketAddr, count: usize, is_store: bool);
}

struct Store(Arena);

/// An arena whose pages have been touched, and come in no order.
fn scattered(count: usize) -> Arena {
    let mut memory = Memory::new(count * PAGE_BYTES).unwrap();
    memory.get_mut(..).unwrap().fill(7);
    let arena = Arena::new(memory, PAGE_BYTES).unwrap();
    fastrand::shuffle(&mut arena.try_take(count).unwrap());
    arena
}

fn iovec(address: usize) -> libc::iovec {
    libc::iovec { iov_base: std::ptr::with_exposed_provenance_mut(address), iov_len: PAGE_BYTES }
}

fn addresses(pages: &mut [Page]) -> Vec<usize> {
    pages.iter_mut().map(|page| page.get_mut().unwrap().as_mut_ptr().expose_provenance()).collect()
}

fn send_or_receive(mut socket: TcpStream, pages: &mut [Page], sends: bool) {
    if sends {
        let mut slices: Vec<_> =
            pages.iter().map(|page| IoSlice::new(page.get().unwrap())).collect();
        let mut rest = &mut slices[..];
        while !rest.is_empty() {
            let count = socket.write_vectored(rest).unwrap();
            IoSlice::advance_slices(&mut rest, count);
        }
    } else {
        let mut slices: Vec<_> =
            pages.iter_mut().map(|page| IoSliceMut::new(page.get_mut().unwrap())).collect();
        let mut rest = &mut slices[..];
        while !rest.is_empty() {
            let count = socket.read_vectored(rest).unwrap();
            assert!(count > 0, "the peer has gone");
            IoSliceMut::advance_slices(&mut rest, count);
        }
    }
}

impl Pages for Store {
    async fn store(&self, from: Readable) -> u8 {
        let mut pages = self.0.take(from.len() / PAGE_BYTES).await.unwrap();
        from.pull(0, Writable::from_pages(&mut pages).unwrap()).await.unwrap();
        pages.last().unwrap().get().unwrap()[PAGE_BYTES - 1]
    }

    async fn load(&self, into: Writable) {
        let pages = self.0.take(into.len() / PAGE_BYTES).await.unwrap();
        into.push(0, Readable::from_pages(&pages).unwrap()).await.unwrap();
    }

    fn copy(&self, client: u32, theirs: Vec<usize>, is_store: bool) {
        let mut pages = self.0.try_take(theirs.len()).unwrap();
        let [ours, theirs] = [addresses(&mut pages), theirs]
            .map(|all| all.into_iter().map(iovec).collect::<Vec<_>>());
        let call = if is_store { libc::process_vm_readv } else { libc::process_vm_writev };
        for (ours, theirs) in ours.chunks(BATCH).zip(theirs.chunks(BATCH)) {
            let count = ours.len() as _;
            // SAFETY: our side is pages that this holds. The client leaves its own alone until the answer.
            #[allow(unsafe_code)]
            let copied =
                unsafe { call(client as _, ours.as_ptr(), count, theirs.as_ptr(), count, 0) };
            assert_eq!(copied as usize, ours.len() * PAGE_BYTES);
        }
    }

    fn stream(&self, client: SocketAddr, count: usize, is_store: bool) {
        send_or_receive(
            TcpStream::connect(client).unwrap(),
            &mut self.0.try_take(count).unwrap(),
            !is_store,
        );
    }
}

fn serve(count: usize) -> ! {
    let arena = scattered(2 * count);
    let builder = Server::builder().service(move |_| PagesServer::new(Store(arena.clone())));
    let server =
        builder.listen(shm_address()).listen("tcp://127.0.0.1:0").unpinned().start().unwrap();
    println!("{} {}", server.addresses()[0], server.addresses()[1]);
    server.run_forever()
}

struct Client {
    arena: Arena,
    count: usize,
    calls: usize,
    is_store: bool,
}

impl Client {
    /// The bytes per second of `call`, which each of some threads makes on a connection of its own.
    fn rate(
        &self,
        address: &str,
        threads: usize,
        call: impl Fn(&PagesClient, &mut [Page]) + Sync,
    ) -> f64 {
        // The threads share a core.
        let address = format!("{address}?idle={}", if threads > 1 { "0s" } else { "spin" });
        let begin = Instant::now();
        thread::scope(|scope| {
            for _ in 0..threads {
                scope.spawn(|| {
                    let client = PagesClient::connect(&address).unwrap();
                    (0..self.calls / threads).for_each(|_| {
                        call(&client, &mut self.arena.take(self.count).wait().unwrap())
                    });
                });
            }
        });
        (self.calls * self.count * PAGE_BYTES) as f64 / begin.elapsed().as_secs_f64()
    }

    fn lend(&self, client: &PagesClient, pages: &mut [Page]) {
        let mark = fastrand::u8(8..);
        pages[self.count - 1].get_mut().unwrap()[PAGE_BYTES - 1] = mark;
        if self.is_store {
            assert_eq!(client.store(Readable::from_pages(&*pages).unwrap()).wait().unwrap(), mark);
        } else {
            client.load(Writable::from_pages(pages).unwrap()).wait().unwrap();
        }
    }

    /// Our rate and its floor, on `shm` with one thread and with four, and on `tcp`.
    fn round(&self, shm: &str, tcp: &str) -> [[f64; 2]; 3] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let copied = self.rate(shm, 1, |client, pages| {
            client.copy(process::id(), addresses(pages), self.is_store).wait().unwrap()
        });
        let streamed = self.rate(shm, 1, |client, pages| {
            let call =
                client.stream(listener.local_addr().unwrap(), self.count, self.is_store).start();
            send_or_receive(listener.accept().unwrap().0, pages, self.is_store);
            call.wait().unwrap();
        });
        [(shm, 1, copied), (shm, THREADS, copied), (tcp, 1, streamed)].map(
            |(address, threads, floor)| {
                [self.rate(address, threads, |client, pages| self.lend(client, pages)), floor]
            },
        )
    }
}

fn main() {
    if let Some((_, count)) = Peer::role() {
        serve(count);
    }
    let (rounds, count) = if is_bench() { (9, 8000) } else { (1, 20) };
    let ((_peer, addresses), arena) = (Peer::start("pages", count), scattered(THREADS * count));
    let (shm, tcp) = addresses.split_once(' ').unwrap();
    println!("{count} scattered pages of 16 KiB in each call; medians of {rounds} rounds");
    for (is_store, direction) in [(true, "pull"), (false, "push")] {
        let client = Client { arena: arena.clone(), count, calls: 3 * THREADS, is_store };
        let rounds: Vec<_> = (0..rounds).map(|_| client.round(shm, tcp)).collect();
        let cases =
            [("shm", "process_vm"), ("shm, four threads", "process_vm"), ("tcp", "a bare socket")];
        for (case, (name, floor)) in cases.into_iter().enumerate() {
            let [ours, theirs] =
                [0, 1].map(|side| median(rounds.iter().map(|round| round[case][side])) / 1e9);
            let ratio = median(rounds.iter().map(|round| round[case][0] / round[case][1]));
            println!(
                "{direction} on {name:<17} {ours:>5.2} GB/s, {floor:<13} {theirs:>5.2} GB/s: {ratio:.2}"
            );
        }
    }
}
