//! A connection's way from its link to its first sealed message.
//!
//! The handshake's bytes travel in the channel's first packets, under its credits. The worker only carries them,
//! and control does the cryptography. Meanwhile the channel holds the user's messages back. A packet without
//! frames then *switches* a direction from clear to sealed:
//!
//! ```text
//! client                                   server
//!   ClientHello                        ->
//!                                      <-  ServerHello, certificate, Finished
//!   certificate, Finished              ->  the owner learns of the connection
//!                                      <-  switch, and one sealed packet
//!   the owner learns of the connection
//!   switch, and messages               ->
//!                                      <-  messages
//! ```
//!
//! So a client's connect ends only when the server has accepted its certificate, and no message reaches a side
//! before its owner is ready for one.

use std::collections::VecDeque;

use super::connection::{CHANGED, Connection, FLUSH, Phase};
use crate::channel::packet::{Frames, Header, Kind};
use crate::control::{Opened, Request};
use crate::fabric::sealed::CLEAR_BYTES;
use crate::terms::Side;
use crate::tls::{self, HandshakeStep, PacketKey, Secured};
use crate::{Error, Result};

const _: () = assert!(CLEAR_BYTES == Header::BYTES);

pub(super) struct Securing {
    side: Side,
    stage: Stage,
    /// The handshake's bytes that wait for credits.
    unsent: VecDeque<u8>,
    /// Each is here from the handshake's end until it is put to use.
    sealer: Option<PacketKey>,
    opener: Option<PacketKey>,
    opened: Option<Opened>,
}

enum Stage {
    Handshake,
    /// The handshake has failed on this side. The peer is told, and then disconnects.
    Failed(Error),
    /// A client waits for the server's first sealed packet.
    Unconfirmed,
    /// The owner has yet to take the connection's facts.
    Unannounced,
    Switching,
    /// A server has switched, and owes its first sealed packet.
    Confirming,
    /// A server waits for the client's switch.
    Confirmed,
}

impl Securing {
    pub fn new(side: Side, opened: Opened) -> Box<Self> {
        Box::new(Self {
            side,
            stage: Stage::Handshake,
            unsent: VecDeque::new(),
            sealer: None,
            opener: None,
            opened: Some(opened),
        })
    }

    /// Why the handshake has failed, if this side has found that it has.
    pub fn failure(&self) -> Option<Error> {
        if let Stage::Failed(cause) = &self.stage { Some(cause.clone()) } else { None }
    }
}

fn out_of_turn() -> Error {
    tls::failed("the peer has sent a packet out of turn")
}

impl Connection {
    /// Checks and decrypts a packet, if the connection has TLS. Every packet comes through here before it is
    /// [received](Self::receive). One that is refused ends the connection.
    #[inline]
    pub fn unseal<'a>(&mut self, packet: &'a mut [u8]) -> &'a [u8] {
        if self.link.sealed().is_some() { self.unseal_apart(packet) } else { packet }
    }

    #[inline(never)]
    fn unseal_apart<'a>(&mut self, packet: &'a mut [u8]) -> &'a [u8] {
        let link = self.link.sealed().expect("the caller has looked");
        link.open(packet).unwrap_or_else(|cause| {
            self.abort(cause);
            &[]
        })
    }

    /// Whether the connection has TLS, and its user's messages cannot flow yet.
    #[inline]
    pub fn is_securing(&self) -> bool {
        cfg!(feature = "tls") && self.securing.is_some()
    }

    /// Whether the connection is securing, or has ended while it was and is not yet settled.
    pub(crate) fn lacks_its_tls(&self) -> bool {
        self.channel.holds_messages()
    }

    /// Whether loans may be reached by one-sided transfers, which no cipher covers.
    pub fn allows_one_sided(&mut self) -> bool {
        self.link.sealed().is_none_or(|link| link.allows_one_sided())
    }

    /// Takes what control has made of the handshake's latest bytes.
    #[cold]
    pub fn continue_handshake(&mut self, step: HandshakeStep) {
        let Some(securing) = &mut self.securing else { return };
        let is_silent = step.output.is_empty();
        securing.unsent.extend(step.output);
        self.attention |= FLUSH;
        match step.outcome {
            None => {}
            Some(Err(cause)) if is_silent => self.abort(cause),
            Some(Err(cause)) => securing.stage = Stage::Failed(cause),
            Some(Ok(Secured { sealer, opener, certificates })) => {
                (securing.sealer, securing.opener) = (Some(sealer), Some(opener));
                securing.opened.as_mut().expect("the handshake ends once").certificates =
                    certificates;
                securing.stage = if securing.side == Side::Client {
                    Stage::Unconfirmed
                } else {
                    Stage::Unannounced
                };
            }
        }
    }

    /// Takes a packet that has come while the connection [is securing](Self::is_securing).
    #[cold]
    pub(super) fn take_handshake_packet(
        &mut self,
        packet: &[u8],
        frames: Frames<'_>,
    ) -> Result<()> {
        let (Some(securing), Some(link)) = (&mut self.securing, self.link.sealed()) else {
            return Ok(());
        };
        let kind = Header::parse(packet).ok_or_else(out_of_turn)?.0.kind(&frames)?;
        self.attention |= FLUSH;
        match (&securing.stage, link.is_opening()) {
            (Stage::Failed(_), _) => {}
            (_, true) if !frames.is_empty() => return Err(out_of_turn()),
            (Stage::Unconfirmed, true) => securing.stage = Stage::Unannounced,
            (_, true) => {}
            (_, false) if kind == Kind::Credit => {}
            (Stage::Unconfirmed | Stage::Confirmed, false) if frames.is_empty() => {
                link.start_opening(securing.opener.take().expect("the handshake has ended"));
                if securing.side == Side::Server {
                    self.finish_securing();
                }
            }
            // After a client's last flight, only an alert can come.
            (Stage::Handshake | Stage::Unconfirmed, false) => {
                let bytes = frames.handshake_bytes().ok_or_else(out_of_turn)?;
                self.claim.iter().for_each(|claim| claim.send(Request::Handshake(bytes.into())));
            }
            (_, false) => return Err(out_of_turn()),
        }
        Ok(())
    }

    /// Posts what the handshake has to send, as far as there are credits.
    #[cold]
    pub(super) fn transmit_handshake(&mut self) -> Result<()> {
        while let (Some(securing), Some(link)) = (&mut self.securing, self.link.sealed())
            && self.channel.can_send(link)
        {
            match securing.stage {
                _ if !securing.unsent.is_empty() => {
                    let len = securing.unsent.len().min(self.channel.max_handshake_bytes());
                    self.channel
                        .post_handshake(link, &securing.unsent.drain(..len).collect::<Vec<_>>())?;
                }
                // The switch can now follow at once, even if the owner's thread then goes away.
                Stage::Unannounced => {
                    self.attention |= CHANGED;
                    break;
                }
                Stage::Switching => {
                    self.channel.post_handshake(link, &[])?;
                    link.start_sealing(securing.sealer.take().expect("the handshake has ended"));
                    match securing.side {
                        Side::Client => self.finish_securing(),
                        Side::Server => securing.stage = Stage::Confirming,
                    }
                }
                Stage::Confirming => {
                    self.channel.post_handshake(link, &[])?;
                    securing.stage = Stage::Confirmed;
                }
                _ => break,
            }
        }
        Ok(())
    }

    fn finish_securing(&mut self) {
        self.securing = None;
        self.claim.iter().for_each(|claim| claim.send(Request::Secured));
        self.channel.hold_messages(false);
    }

    /// Gives the facts of a connection whose handshake has just succeeded, and makes it live. Ask before each
    /// [`settle`](super::Endpoint::settle), and flush afterwards.
    #[inline]
    pub fn take_opened(&mut self) -> Option<Opened> {
        if !self.is_securing() || self.phase != Phase::Securing || !self.has_changed() {
            return None;
        }
        let securing = self.securing.as_mut()?;
        securing.stage = Stage::Switching;
        let opened = securing.opened.take()?;
        self.attention &= !CHANGED;
        self.go_live(&opened);
        Some(opened)
    }
}
