//! Calls from a server to its client: how a client offers services, and how a handler reaches them.

use std::sync::Arc;

use crate::{
    Connection, ConnectionBuilder, Error, ErrorKind, Peer, Result, ServerBuilder, SharedConnection,
    Tracing,
};

impl ConnectionBuilder {
    /// Offers services on the connection, which the server's handlers reach through [`Peer::connection`].
    /// `services` describes them, with their interceptors and limits, and has no address, workers or accept hook.
    ///
    /// On a [`Connection`] they run while its thread waits for anything of spinrpc's, such as
    /// [`closed`](Connection::closed). A [`SharedConnection`] or a [`Pool`](crate::Pool) connects at once, builds them
    /// on a background worker of its own, and offers the same ones again after a reconnect.
    ///
    /// A server whose release cannot call them fails the connect with [`Unsupported`](ErrorKind::Unsupported).
    pub fn serve(mut self, services: ServerBuilder) -> Self {
        self.services = Some(services.into_offer().map(Arc::new));
        self
    }
}

impl Peer {
    /// The connection that this peer came over, for generated clients of the services that it
    /// [offers](ConnectionBuilder::serve). It can be kept on this worker.
    ///
    /// [`closed`](Connection::closed) tells when the peer has gone, and [`close`](Connection::close) sends it away.
    /// Dropping it leaves the connection open. It fails with [`Unsupported`](ErrorKind::Unsupported) if the peer
    /// offers no services.
    pub fn connection(&self) -> Result<Connection> {
        let outgoing = self.outgoing.as_ref().ok_or_else(|| {
            let message = format!(
                "{} offers no services; it needs `ConnectionBuilder::serve`, which the first release of spinrpc lacks",
                self.address()
            );
            Error::new(ErrorKind::Unsupported, message)
        })?;
        let gone = || Error::new(ErrorKind::Closed, format_args!("{} has gone", self.address()));
        let outgoing = outgoing.upgrade().ok_or_else(gone)?;
        Ok(Connection::borrow(outgoing, self.address().clone(), &self.options()))
    }

    /// As [`connection`](Self::connection), for any thread. This worker makes the calls, and times them out. It cannot
    /// connect again, so it is [`closed`](SharedConnection::closed) once the peer has gone. Only a server has it.
    pub fn shared_connection(&self) -> Result<SharedConnection> {
        let connection = self.connection()?;
        if connection.is_of_client() {
            let message = "a client's handler has only `connection`; to call from other threads, connect with `lazy`";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(SharedConnection::attached(connection, self.options()))
    }

    /// Calls to the peer carry traces if its own do.
    fn options(&self) -> ConnectionBuilder {
        if self.is_traced {
            Connection::builder().interceptor(Tracing)
        } else {
            Connection::builder()
        }
    }
}
