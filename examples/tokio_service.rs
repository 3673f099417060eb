//! A service at home in tokio: `cargo run --release --features tokio --example tokio_service [ADDRESS]`.
//!
//! Its handlers use tokio's files and timers, share their state with `main`, and fail with `?`.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, ensure};
use futures::{StreamExt, stream};
use spinrpc::{Connection, Context, Error, Idle, Peer, Server, Settings, Stream, Tracing};
use tokio::sync::broadcast;

#[spinrpc::service]
trait Notes {
    #[fallible]
    async fn write(&self, name: &str, text: &str) -> anyhow::Result<()>;
    #[fallible]
    async fn read(&self, name: &str) -> anyhow::Result<String>;
    /// Gives the name of each note that is written, until the server shuts down.
    fn watch(&self, cx: &Context) -> impl Stream<Item = String>;
}

struct Folder {
    path: PathBuf,
    changes: broadcast::Sender<String>,
}

impl Folder {
    fn path_of(&self, name: &str) -> spinrpc::Result<PathBuf> {
        if name.is_empty() || !name.chars().all(char::is_alphanumeric) {
            return Err(
                Error::application(400, "a name is letters and digits").with_metadata("name", name)
            );
        }
        Ok(self.path.join(name))
    }
}

impl Notes for Folder {
    async fn write(&self, name: &str, text: &str) -> anyhow::Result<()> {
        tokio::fs::write(self.path_of(name)?, text).await?;
        let _ = self.changes.send(name.into());
        Ok(())
    }

    async fn read(&self, name: &str) -> anyhow::Result<String> {
        tokio::fs::read_to_string(self.path_of(name)?)
            .await
            .with_context(|| format!("cannot read {name}"))
    }

    fn watch(&self, cx: &Context) -> impl Stream<Item = String> {
        let names = stream::unfold(self.changes.subscribe(), async |mut changes| {
            Some((changes.recv().await.ok()?, changes))
        });
        names.take_until(cx.draining())
    }
}

async fn authenticate(_: &Peer, token: &[u8]) -> Result<(), String> {
    tokio::time::sleep(Duration::from_millis(1)).await; // It stands for a lookup.
    if token == b"sesame" { Ok(()) } else { Err("wrong token".into()) }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let path = PathBuf::from(format!("/dev/shm/spinrpc-notes-{}", std::process::id()));
    tokio::fs::create_dir(&path).await?;
    let folder = Arc::new(Folder { path: path.clone(), changes: broadcast::channel(16).0 });

    let server = Server::builder()
        .tokio(tokio::runtime::Handle::current())
        .service(move |_| NotesServer::shared(folder.clone()))
        .on_connect_async(authenticate)
        .interceptor(|_| Tracing)
        .settings(Settings::new().idle(Idle::SLEEP))
        .listen(std::env::args().nth(1).unwrap_or("shm://tokio-service".into()))
        .start()?;

    let options = Connection::builder().hello("sesame").interceptor(Tracing);
    let notes = NotesClient::new(options.connect_async(&server.addresses()[0]).await?);
    let mut changes = notes.watch().await?;
    notes.write("todo", "buy a NIC").await?;
    println!(
        "{:?} has changed: {}",
        changes.recv().await.context("no change")??,
        notes.read("todo").await?
    );
    for name in ["absent", "../etc"] {
        let error = notes.read(name).await.err().context("it should fail")?;
        println!("code {:?}: {}", error.code(), error.message());
    }

    // The subscription ends at once, so the shutdown does not need its grace.
    let ((), end) = tokio::join!(server.shutdown_async(Duration::from_secs(600)), changes.recv());
    ensure!(end.is_none());
    notes.as_ref().close().await?;
    Ok(tokio::fs::remove_dir_all(path).await?)
}
