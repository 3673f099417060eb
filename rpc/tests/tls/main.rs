//! What is particular to TLS. With `SPINRPC_TEST_TLS=1`, the conformance suite shows that all else works with it.

mod certificates;
mod exports;
mod handshakes;
#[path = "../suite/support/pki.rs"]
mod pki;
mod tampering;

use std::fmt::Debug;

use spinrpc::{Context, ErrorKind, Memory, Readable, Result, Server, ServerBuilder};

#[spinrpc::service]
trait Vault {
    fn echo(&self, text: String) -> String {
        text
    }

    /// The certificate that the handler sees.
    fn whoami(&self, cx: &Context) -> Option<Vec<u8>> {
        cx.peer().certificates().first().map(|certificate| certificate.to_vec())
    }

    #[fallible]
    async fn pull(&self, loan: Readable) -> Result<Vec<u8>> {
        let mut memory = Memory::new(loan.len())?;
        loan.pull(0, memory.writable(..)?).await?;
        Ok(memory.reclaim().await?.to_vec())
    }
}

impl Vault for () {}

fn vault() -> ServerBuilder {
    Server::builder().service(|_| VaultServer::new(()))
}

#[track_caller]
fn fails<T: Debug>(result: Result<T>, kind: ErrorKind, words: &str) -> String {
    let error = result.expect_err("it should have failed");
    assert!(
        error.kind() == kind && error.to_string().contains(words),
        "expected {kind:?} with {words:?}, got {error:?}"
    );
    error.to_string()
}

fn has(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}
