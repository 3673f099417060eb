use spinrpc::{Incoming, Reply, Stream};

#[spinrpc::service]
trait Shapes {
    #[oneway]
    fn answers(&self) -> u8;
    #[oneway(fast)]
    fn configured(&self);
    fn twice(&self, reply: Reply<u8>) -> u8;
    fn two_replies(&self, first: Reply<u8>, second: Reply<u8>);
    async fn two_streams(&self, first: Incoming<u8>, second: Incoming<u8>);
    async fn borrowed(&self, lines: Incoming<&str>);
    fn cannot_wait(&self, lines: Incoming<String>) -> usize;
    async fn deferred(&self, lines: Incoming<String>, reply: Reply<usize>);
    fn fallible(&self) -> Option<impl Stream<Item = u8>>;
}

#[spinrpc::service]
#[fallible]
trait Failures {
    #[fallible]
    fn cannot_fail(&self) -> u8;
    fn unmarked(&self) -> spinrpc::Result<impl spinrpc::Stream<Item = u8>>;
}

fn main() {}
