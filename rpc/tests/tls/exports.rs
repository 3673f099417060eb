//! Exports, whose bytes move in messages under TLS.

use std::time::Duration;

use spinrpc::simulation::check;
use spinrpc::{Connection, Context, ErrorKind, Export, ExportedMemory, Memory, Server, sleep};

use crate::fails;
use crate::pki::Ca;

const TABLE_BYTES: usize = 2 << 20;

#[spinrpc::service]
trait Index {
    fn table(&self, cx: &Context) -> Option<Export>;
}

impl Index for ExportedMemory {
    fn table(&self, cx: &Context) -> Option<Export> {
        self.export(cx).ok()
    }
}

#[test]
fn a_client_that_sleeps_through_a_recall_in_mid_read_loses_only_that_read() {
    let ca = Ca::new("ca");
    let identity = ca.issue(&["test"]);
    check(0..3, |cluster| {
        let exported = ExportedMemory::new(Memory::new(TABLE_BYTES)?)?;
        let served = exported.clone();
        let builder = Server::builder().service(move |_| IndexServer::new(served.clone()));
        let _server = builder.tls(ca.server(&identity)).listen("rdma://0.0.0.0:1").start()?;
        let (options, reader) =
            (Connection::builder().tls(ca.client(&identity)), cluster.host("reader"));
        let frozen = reader.clone();
        let reading = reader.spawn(move || {
            let index = IndexClient::new(options.connect("rdma://test:1")?);
            let (table, mut ours) = (index.table().wait()?.unwrap(), Memory::new(TABLE_BYTES)?);
            let read = index.as_ref().read(&table, 0, ours.writable(..)?).start();
            // Once this is answered, the server has queued the first parts, and the recall must wait behind them.
            index.as_ref().ping().wait()?;
            frozen.freeze();
            fails(read.wait(), ErrorKind::NotLent, "was revoked");
            Ok(index.as_ref().ping().wait()?)
        });
        sleep(Duration::from_millis(500)).wait();
        exported.revoke()?.reclaim().wait()?;
        reader.thaw();
        reading.join()
    });
}
