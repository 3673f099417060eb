//! RPC's part of the transport's handshake, and the offer of further rails that follows it.

use std::net::SocketAddr;

use bytes::{Buf, BufMut};

use super::{CallWindow, RailId};

/// A client's part.
#[derive(Clone, Copy, Default)]
pub(crate) struct Hello {
    pub worker: Option<usize>,
    /// Whether it reads tables of loans, and the frames that came with them.
    pub has_tables: bool,
    pub wants_rails: bool,
    /// Set if this is no connection of its own, but a further queue pair of one.
    pub rail: Option<RailRequest>,
    /// The call window of the services that it offers, if it offers any.
    pub serves: Option<CallWindow>,
}

#[derive(Clone, Copy)]
pub(crate) struct RailRequest {
    /// From the [`RailOffer`].
    pub secret: u64,
    pub id: RailId,
}

impl Hello {
    pub fn encode(&self) -> Vec<u8> {
        let mut payload =
            self.worker.map_or(u32::MAX, |worker| worker as u32).to_le_bytes().to_vec();
        let flags = [self.has_tables, self.wants_rails, self.rail.is_some(), self.serves.is_some()];
        payload.put_u8(pack(&flags));
        if let Some(RailRequest { secret, id }) = self.rail {
            payload.put_u64_le(secret);
            payload.put_u32_le(id);
        }
        if let Some(window) = self.serves {
            put_window(&mut payload, window);
        }
        payload
    }

    pub fn parse(mut payload: &[u8]) -> Option<Self> {
        let worker = payload.try_get_u32_le().ok()?;
        // The first release sends no flags.
        let [has_tables, wants_rails, is_rail, serves] = unpack(payload.try_get_u8().unwrap_or(0));
        let rail = if is_rail {
            let (secret, id) = (payload.try_get_u64_le().ok()?, payload.try_get_u32_le().ok()?);
            Some(RailRequest { secret, id })
        } else {
            None
        };
        let serves = if serves { Some(take_window(&mut payload)?) } else { None };
        let worker = (worker != u32::MAX).then_some(worker as usize);
        Some(Self { worker, has_tables, wants_rails, rail, serves })
    }
}

/// Where a client may connect further rails, and what it must show there.
#[derive(Clone)]
pub(crate) struct RailOffer {
    pub secret: u64,
    pub sockets: Vec<SocketAddr>,
}

impl RailOffer {
    /// Keeps the frame within the room that every connection has above its message limit.
    const MAX_SOCKETS: usize = 32;

    pub fn encode(&self) -> Vec<u8> {
        let mut body = self.secret.to_le_bytes().to_vec();
        for socket in self.sockets.iter().take(Self::MAX_SOCKETS) {
            let ip = match socket {
                SocketAddr::V4(socket) => socket.ip().to_ipv6_mapped(),
                SocketAddr::V6(socket) => *socket.ip(),
            };
            body.put_u128(ip.to_bits());
            body.put_u16_le(socket.port());
        }
        body
    }

    pub fn parse(mut body: &[u8]) -> Option<Self> {
        let secret = body.try_get_u64_le().ok()?;
        let socket = |mut entry: &[u8]| {
            let ip = std::net::Ipv6Addr::from_bits(entry.try_get_u128().ok()?);
            Some((ip.to_canonical(), entry.try_get_u16_le().ok()?).into())
        };
        let sockets = body.chunks(18).take(Self::MAX_SOCKETS).map(socket).collect::<Option<_>>()?;
        Some(Self { secret, sockets })
    }
}

/// A server's part.
#[derive(Clone, Copy, Default)]
pub(crate) struct Welcome {
    pub worker: usize,
    pub workers: usize,
    pub window: CallWindow,
    /// The server has an accept hook, so the client's first frame must be its hello. A token does
    /// not fit the handshake itself.
    pub wants_hello: bool,
    /// As in a [`Hello`]. It is set only if the hello's was.
    pub has_tables: bool,
    /// The server can call the services that the hello has offered.
    pub calls_back: bool,
}

impl Welcome {
    pub fn encode(&self) -> Vec<u8> {
        let mut payload = Vec::new();
        payload.put_u16_le(self.worker as u16);
        payload.put_u16_le(self.workers as u16);
        put_window(&mut payload, self.window);
        payload.put_u8(pack(&[self.wants_hello, self.has_tables, self.calls_back]));
        payload
    }

    pub fn parse(mut payload: &[u8]) -> Option<Self> {
        let worker = payload.try_get_u16_le().ok()?.into();
        let workers = payload.try_get_u16_le().ok()?.into();
        let window = take_window(&mut payload)?;
        let [wants_hello, has_tables, calls_back] = unpack(payload.try_get_u8().ok()?);
        let welcome = Self { worker, workers, window, wants_hello, has_tables, calls_back };
        (worker < workers).then_some(welcome)
    }
}

/// Makes a byte of flags. The first is its lowest bit, so a new one goes last.
fn pack(flags: &[bool]) -> u8 {
    flags.iter().enumerate().map(|(bit, &is_set)| u8::from(is_set) << bit).sum()
}

/// Undoes [`pack`], and ignores any further flags.
fn unpack<const N: usize>(flags: u8) -> [bool; N] {
    std::array::from_fn(|bit| flags & 1 << bit != 0)
}

fn put_window(payload: &mut Vec<u8>, window: CallWindow) {
    payload.put_u32_le(window.calls as u32);
    payload.put_u32_le(window.bytes as u32);
}

fn take_window(payload: &mut &[u8]) -> Option<CallWindow> {
    let (calls, bytes) = (payload.try_get_u32_le().ok()?, payload.try_get_u32_le().ok()?);
    Some(CallWindow { calls: calls as usize, bytes: bytes as usize })
}
