//! A pool's calls that go by key, to one member, or to all.

use spinrpc_transport::engine::Rights;

use super::Call;
use crate::client::shared::target_of;
use crate::routing::{Destination, Key};
use crate::runtime::{Buffer, Contents};
use crate::{Error, ErrorKind, Pending, Pool, Result, Status};

impl<T> Call<T, Pool> {
    /// Sends the call to the member that owns `key`, and there to the worker that
    /// [owns it](crate::WorkerInfo::owner_of). Every client with the same members chooses the same one.
    ///
    /// No other member is tried: while the owner is down, the call waits under its deadline.
    pub fn key(self, key: impl AsRef<[u8]>) -> Self {
        self.to(Ok(Destination::Owner(Key::of(key.as_ref()))))
    }

    /// Sends the call to this member, and to no other. While it is down, the call waits under its deadline.
    pub fn member(self, member: impl AsRef<str>) -> Self {
        self.to(target_of(member.as_ref()).map(|target| Destination::Member(target.into())))
    }

    fn to(mut self, destination: Result<Destination>) -> Self {
        self.request = self.request.and_then(|mut request| {
            request.0.routing.destination = destination?;
            Ok(request)
        });
        self
    }

    /// Sends the call to each of the pool's [members](Pool::members), and returns at once with each one's
    /// target and call. It cannot lend a [`Writable`](crate::Writable).
    pub fn broadcast(self) -> Vec<(String, Pending<T, Pool>)> {
        let start = |member: Status| {
            let copy = Self {
                transport: self.transport.clone(),
                request: self.request.as_ref().map_err(Error::clone).and_then(duplicate),
                options: self.options.as_ref().map(|options| Box::new(options.duplicate())),
                ..self
            };
            let destination = Destination::Member(member.target().into());
            (member.target().into(), copy.to(Ok(destination)).start())
        };
        self.transport.members().into_iter().map(start).collect()
    }
}

fn duplicate(request: &Buffer) -> Result<Buffer> {
    let Contents { bytes, loans, metadata, .. } = &*request.0;
    if loans.iter().any(|loan| loan.rights() == Rights::Write) {
        let message = "a broadcast cannot lend a `Writable`, which every member would write; call each member";
        return Err(Error::new(ErrorKind::BadArguments, message));
    }
    let mut copy = Buffer::default();
    (copy.0.bytes, copy.0.loans, copy.0.metadata) =
        (bytes.clone(), loans.clone(), metadata.clone());
    Ok(copy)
}
