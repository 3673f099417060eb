//! Connections for any thread. A background worker owns them, and makes the calls for their users.
//!
//! On the user's side a `SharedHandle` turns calls into commands. On the worker a `Cluster` keeps its
//! `Member`s connected, makes the calls, and puts each outcome in its caller's reply slot.

mod bridge;
mod cluster;
mod commands;
mod ending;
mod flushes;
mod handle;
mod health;
mod member;
mod members;
mod names;
mod slot;
mod status;
mod worker;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub(super) use self::handle::SharedHandle;
pub use self::status::Status;
use super::{Call, Caller, Connection, ConnectionBuilder, call};
use crate::method::{FLUSH, PING, READY};
use crate::{Address, Error, ErrorKind, Result};

/// A connection that any thread or runtime can call over, and that connects again when it breaks.
///
/// A background worker owns the queue pair. By default one serves all of a process's shared
/// connections, and sleeps when it is idle. Choosing an [`Idle`](crate::Idle) or a
/// [core](ConnectionBuilder::core) gives a connection a worker of its own.
///
/// While it is down, calls wait under their deadlines, and it tries again after 10 ms to 2 s, with
/// jitter. Each try looks the name up and sends the hello. Calls fail at once where trying again is
/// unlikely to help, as after a refusal. A call whose connection breaks is sent again only if it did
/// not run, or its method is `#[idempotent]`.
///
/// It closes in the background when the last clone, call and stream is dropped.
#[derive(Clone)]
pub struct SharedConnection(pub(super) Arc<SharedHandle>);

/// Connections to several servers, or to several addresses of one, that calls are spread over.
///
/// Each member behaves as a [`SharedConnection`]. A call goes to the one with the fewest under way,
/// and not to one that is down or draining. One whose call has timed out is passed over for 1 s, and
/// for twice as long each time that happens again, up to 32 s.
#[derive(Clone)]
pub struct Pool(pub(super) Arc<SharedHandle>);

impl SharedConnection {
    pub(crate) fn attached(connection: Connection, options: ConnectionBuilder) -> Self {
        Self(SharedHandle::attached(connection, options))
    }

    /// Connects, with the default options, when it is first used. If `address` is malformed, every
    /// call says so.
    pub fn lazy(address: impl AsRef<str>) -> Self {
        Connection::builder().lazy(address)
    }

    /// Connects with the default options, and blocks until that has worked or failed.
    pub fn connect(address: impl AsRef<str>) -> Result<Self> {
        let connection = Self::lazy(address);
        connection.ready().wait().map(|()| connection)
    }

    /// A call that ends when it is connected, or with the cause when a try has failed. It sends nothing, so
    /// use [`ping`](Self::ping) to learn whether the server answers.
    pub fn ready(&self) -> Call<(), Self> {
        call(self, &READY, false, |_| Ok(()), |_| Ok(()))
    }

    /// As [`Connection::ping`].
    pub fn ping(&self) -> Call<(), Self> {
        call(self, &PING, false, |_| Ok(()), |_| Ok(()))
    }

    /// Closes the connection for good, for its clones too, and returns the wait for that. What has been sent is
    /// delivered, and the calls that have no answer yet fail. Unlike the last drop, it never blocks.
    pub fn close(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        close(&self.0)
    }

    /// Ends when it will not connect again: after a [`close`](Self::close), or when the
    /// [peer](crate::Peer::shared_connection) has gone. It is `Ok` if either side said goodbye. Like a clone, it
    /// keeps the connection open.
    pub fn closed(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        let handle = self.0.clone();
        async move { handle.ending.clone().wait().await }
    }

    /// As [`Connection::flush`]. It also tells of messages that a broken connection may have lost.
    pub fn flush(&self) -> Call<(), Self> {
        call(self, &FLUSH, false, |_| Ok(()), |_| Ok(()))
    }

    /// Which address it has taken, or why it is down.
    pub fn status(&self) -> Status {
        self.0.members().remove(0)
    }
}

impl Pool {
    /// With the default options. Each member is an address, or a list to fall back through. It
    /// connects when it is first used.
    pub fn new(members: impl IntoIterator<Item: AsRef<str>>) -> Result<Self> {
        Connection::builder().pool(members)
    }

    /// Adds a member, and returns whether it is new.
    pub fn add(&self, member: impl AsRef<str>) -> Result<bool> {
        self.0.add(&target_of(member.as_ref())?, None)
    }

    /// Makes a member of each address that a host name has, as in `tcp://kv.example:7471`, and looks the name up
    /// again at this `interval`. It returns whether the name is new. A failed lookup leaves the members as they are.
    ///
    /// IPv6 addresses count only if the name has no others.
    pub fn follow(&self, name: impl AsRef<str>, interval: Duration) -> Result<bool> {
        let name: Address = name.as_ref().parse()?;
        if !name.has_host_name() {
            let message = format!("{name} has no host name to follow; use `add`");
            return Err(Error::new(ErrorKind::InvalidAddress, message));
        }
        self.0.add(name.as_ref(), Some(interval.max(Duration::from_millis(10))))
    }

    /// Takes a member out, or a name with its members, and returns whether there was one. Its calls and streams go on
    /// to their end.
    pub fn remove(&self, member: impl AsRef<str>) -> Result<bool> {
        self.0.remove(&target_of(member.as_ref())?)
    }

    /// The state of each member, in the order that they were added. A name stands for its members until it has
    /// been found.
    pub fn members(&self) -> Vec<Status> {
        self.0.members()
    }

    /// A call that ends when any member is connected, or with a cause when all have failed. With
    /// [`member`](Call::member) or [`broadcast`](Call::broadcast) it is about one member.
    pub fn ready(&self) -> Call<(), Self> {
        call(self, &READY, false, |_| Ok(()), |_| Ok(()))
    }

    /// As [`Connection::ping`]. [`member`](Call::member) or [`broadcast`](Call::broadcast) says whom to ping.
    pub fn ping(&self) -> Call<(), Self> {
        call(self, &PING, false, |_| Ok(()), |_| Ok(()))
    }

    /// As [`SharedConnection::close`], for every member.
    pub fn close(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        close(&self.0)
    }

    /// As [`SharedConnection::flush`], always for every member. One-way messages keep their order only at each server.
    pub fn flush(&self) -> Call<(), Self> {
        call(self, &FLUSH, false, |_| Ok(()), |_| Ok(()))
    }
}

fn close(handle: &SharedHandle) -> impl Future<Output = Result<()>> + Send + use<> {
    let ending = handle.close().map(|()| handle.ending.clone());
    async { ending?.wait().await }
}

/// One spelling for each member.
pub(super) fn target_of(list: &str) -> Result<String> {
    Ok(Address::parse_list(list)?.iter().map(Address::as_ref).collect::<Vec<_>>().join(","))
}

/// The first address of a list, which speaks for its member.
fn first_of(list: &str) -> Result<Address> {
    Ok(Address::parse_list(list)?.remove(0))
}

/// Fails if only one of two members has TLS, since any call could then go in clear.
fn check_same_tls(options: &ConnectionBuilder, known: &str, new: &str) -> Result<()> {
    let has_tls = |list| first_of(list).map(|first| first.apply(&options.settings).has_tls());
    if has_tls(known)? == has_tls(new)? {
        return Ok(());
    }
    let message = format!(
        "only one of {known} and {new} asks for TLS; give each member of a pool its own `tls_` keys"
    );
    Err(Error::new(ErrorKind::InvalidAddress, message))
}

impl Caller for SharedConnection {
    type Transport = Arc<SharedHandle>;

    fn transport(&self) -> Arc<SharedHandle> {
        self.0.clone()
    }
}

impl Caller for Pool {
    type Transport = Arc<SharedHandle>;

    fn transport(&self) -> Arc<SharedHandle> {
        self.0.clone()
    }
}

impl fmt::Debug for SharedConnection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SharedConnection").field(&self.status()).finish()
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pool").field(&self.members()).finish()
    }
}
