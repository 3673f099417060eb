//! InfiniBand's connection manager: REQ, REP and RTU to connect, and DREQ and DREP to disconnect.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::faults::CmMessage as Kind;
use super::network::Service;
use super::world::World;
use crate::address::Place;
use crate::fabric::{Event, Id, Rejection};
use crate::{Error, ErrorKind};

/// A real manager waits for seconds. These shorter times keep the same order among themselves and
/// against a test's time limits.
const RESEND_AFTER: Duration = Duration::from_millis(20);
const MAX_RESENDS: u32 = 15;
const TIMEWAIT: Duration = Duration::from_millis(100);

/// Private data is padded with zeros to these lengths.
const REQUEST_BYTES: usize = 56;
const REPLY_BYTES: usize = 196;
const REJECT_BYTES: usize = 148;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Listening,
    Idle,
    RequestSent,
    RequestReceived,
    ReplySent,
    Established,
    DisconnectSent,
    /// The peer gets no answer, and the queue pair goes on, until the user disconnects.
    DisconnectReceived,
    Closed,
}

pub(super) struct Socket {
    pub node: usize,
    pub state: State,
    /// What a listener is bound to, or what the client has asked for.
    pub service: Service,
    /// Where its messages go.
    pub remote: IpAddr,
    pub peer: Option<Peer>,
    pub queue_pair: Option<u64>,
    pub ack_timeout: Duration,
}

/// What the other side of a connection said about itself.
#[derive(Clone, Copy)]
pub(super) struct Peer {
    pub ip: IpAddr,
    id: Id,
    pub number: u32,
    pub first_sequence: u64,
}

#[derive(Clone)]
struct Message {
    kind: Kind,
    from: Peer,
    to: IpAddr,
    service: Service,
    to_id: Option<Id>,
    data: Vec<u8>,
    /// InfiniBand's reason for a reject.
    reason: u8,
}

const NO_LISTENER: u8 = 8;
const STALE: u8 = 10;
const CONSUMER: u8 = 28;

impl Socket {
    pub fn is_wildcard(&self) -> bool {
        self.state == State::Listening && self.service.is_wildcard()
    }
}

impl World {
    pub fn open(
        &mut self,
        node: usize,
        state: State,
        (service, remote): (Service, IpAddr),
        ack_timeout: Duration,
    ) -> Id {
        let id = Id(self.new_handle());
        let socket =
            Socket { node, state, service, remote, peer: None, queue_pair: None, ack_timeout };
        self.sockets.insert(id, socket);
        id
    }

    /// The ids of the sockets that `is_it` picks, oldest first.
    pub fn find_sockets(&self, is_it: impl Fn(&Socket) -> bool) -> impl Iterator<Item = Id> {
        self.sockets.iter().filter(move |(_, socket)| is_it(socket)).map(|(id, _)| *id)
    }

    /// The listener on a node whose service `is_it`.
    pub fn listener(&self, node: usize, is_it: impl Fn(&Service) -> bool) -> Option<Id> {
        let is_it = |socket: &Socket| {
            let is_here = socket.node == node
                || (socket.is_wildcard() && socket.node == self.nodes[node].host);
            is_here && socket.state == State::Listening && is_it(&socket.service)
        };
        self.find_sockets(is_it).next()
    }

    pub fn raise(&mut self, id: Id, event: Event) {
        if let Some(socket) = self.sockets.get(&id) {
            let host = self.nodes[socket.node].host;
            self.nodes[host].news.add();
            self.nodes[host].events[socket.service.scheme as usize].push_back((id, event));
        }
    }

    fn enter(&mut self, id: Id, state: State) {
        self.sockets.get_mut(&id).expect("the socket exists").state = state;
    }

    pub fn connect(&mut self, id: Id, data: &[u8]) {
        self.check_ring_is_posted(id);
        let data = padded(&self.tamper(data.into()).concat(), REQUEST_BYTES);
        self.send_until_answered(id, State::RequestSent, data, MAX_RESENDS);
    }

    /// Accepts a request, or returns `false` if the client has left.
    pub fn accept(&mut self, id: Id, data: &[u8]) -> bool {
        self.check_ring_is_posted(id);
        let is_wanted = self.sockets[&id].state == State::RequestReceived;
        if is_wanted {
            self.start_queue_pair(id, true);
            let data = padded(&self.tamper(data.into()).concat(), REPLY_BYTES);
            self.send_until_answered(id, State::ReplySent, data, MAX_RESENDS);
        }
        is_wanted
    }

    pub fn reject(&mut self, id: Id, data: &[u8]) {
        self.send(id, Kind::Reject, padded(data, REJECT_BYTES));
        self.enter(id, State::Closed);
    }

    pub fn notify(&mut self, id: Id) {
        if self.sockets[&id].state == State::ReplySent {
            self.enter(id, State::Established);
            self.raise(id, Event::Established(Vec::new()));
        }
    }

    pub fn disconnect(&mut self, id: Id) {
        self.stop_socket(id);
        match self.sockets[&id].state {
            State::Established => {
                self.send_until_answered(id, State::DisconnectSent, Vec::new(), MAX_RESENDS);
            }
            State::DisconnectReceived => {
                self.send(id, Kind::DisconnectReply, Vec::new());
                self.enter(id, State::Closed);
            }
            _ => {}
        }
    }

    /// Tells the peer once, as the kernel does when an id is destroyed.
    pub fn abandon(&mut self, id: Id) {
        self.stop_socket(id);
        match self.sockets[&id].state {
            State::RequestSent | State::RequestReceived | State::ReplySent => self.reject(id, &[]),
            State::Established => self.send(id, Kind::DisconnectRequest, Vec::new()),
            State::DisconnectReceived => self.send(id, Kind::DisconnectReply, Vec::new()),
            _ => {}
        }
        self.enter(id, State::Closed);
        if let Socket { node, peer: Some(peer), .. } = self.sockets[&id] {
            let end = self.now() + TIMEWAIT;
            self.nodes[node].timewait.insert((peer.ip, peer.number), end);
        }
    }

    /// Enters a state that awaits an answer, and sends its message until one comes.
    fn send_until_answered(&mut self, id: Id, state: State, data: Vec<u8>, resends: u32) {
        let kind = match state {
            State::RequestSent => Kind::Request,
            State::ReplySent => Kind::Reply,
            _ => Kind::DisconnectRequest,
        };
        self.enter(id, state);
        self.send(id, kind, data.clone());
        if self.faults.resends_nothing {
            return;
        }
        let Socket { node, remote, .. } = self.sockets[&id];
        self.after(RESEND_AFTER.saturating_add(self.route_delays(node, remote)), move |world| {
            if world.sockets.get(&id).is_none_or(|socket| socket.state != state) {
                return;
            }
            if resends > 0 {
                return world.send_until_answered(id, state, data, resends - 1);
            }
            world.enter(id, State::Closed);
            let event =
                if state == State::DisconnectSent { Event::Disconnected } else { unreachable() };
            world.raise(id, event);
        });
    }

    fn send(&mut self, id: Id, kind: Kind, data: Vec<u8>) {
        let socket = &self.sockets[&id];
        let queue_pair = socket.queue_pair.and_then(|handle| self.queue_pairs.get(&handle));
        let (number, first_sequence) =
            queue_pair.map_or((0, 0), |ours| (ours.number, ours.first_sequence));
        let from = Peer { ip: self.nodes[socket.node].ip, id, number, first_sequence };
        let to_id = socket.peer.map(|peer| peer.id);
        let (to, service) = (socket.remote, socket.service.clone());
        let message = Message { kind, from, to, service, to_id, data, reason: CONSUMER };
        self.transmit(socket.node, message);
    }

    /// Answers a message for which there is no id.
    fn bounce(&mut self, node: usize, message: &Message, kind: Kind, reason: u8) {
        let from = Peer { ip: message.to, id: message.to_id.unwrap_or(Id(0)), ..message.from };
        let (to, service, to_id) =
            (message.from.ip, message.service.clone(), Some(message.from.id));
        let data = padded(&[], REJECT_BYTES);
        self.transmit(node, Message { kind, from, to, service, to_id, data, reason });
    }

    fn transmit(&mut self, node: usize, message: Message) {
        if !self.is_online(node) || self.faults.lost.contains(&message.kind) {
            return;
        }
        for _ in 0..=u8::from(self.chance(self.faults.cm_duplication)) {
            if !self.chance(self.faults.cm_loss)
                && let Some(time) = self.send_time(node, message.to)
            {
                let (delay, message) = (time.saturating_add(self.faults.cm_delay), message.clone());
                self.after(delay, move |world| world.receive(message));
            }
        }
    }

    fn receive(&mut self, message: Message) {
        let Some(node) = self.reach(message.to) else { return };
        let is_from = |peer: Peer| peer.id == message.from.id;
        let takes_it = |it: &Socket| it.node == node && it.peer.is_none_or(is_from);
        let found = match message.to_id {
            Some(to) => self.sockets.get(&to).is_some_and(takes_it).then_some(to),
            None => self.find_sockets(|it| it.node == node && it.peer.is_some_and(is_from)).next(),
        };
        let Some(id) = found else {
            return match message.kind {
                Kind::Request => self.on_request(node, message),
                Kind::Reply => self.bounce(node, &message, Kind::Reject, CONSUMER),
                Kind::DisconnectRequest => self.bounce(node, &message, Kind::DisconnectReply, 0),
                _ => {}
            };
        };
        let (next, event) = match (message.kind, self.sockets[&id].state) {
            (Kind::Reply, State::RequestSent) => {
                self.sockets.get_mut(&id).expect("it was found").peer = Some(message.from);
                self.start_queue_pair(id, false);
                self.send(id, Kind::ReadyToUse, Vec::new());
                (State::Established, Event::Established(message.data))
            }
            (Kind::Reply, State::Established) => {
                return self.send(id, Kind::ReadyToUse, Vec::new());
            }
            (Kind::ReadyToUse, State::ReplySent) => {
                (State::Established, Event::Established(Vec::new()))
            }
            // The only sign of a client that leaves before the accept is that the accept fails.
            (Kind::Reject, State::RequestReceived) => return self.enter(id, State::Closed),
            (Kind::Reject, State::RequestSent | State::ReplySent | State::Established) => {
                let rejection = match message.reason {
                    NO_LISTENER => Rejection::NoListener,
                    STALE => Rejection::Stale,
                    _ => Rejection::Other(message.data),
                };
                (State::Closed, Event::Rejected(rejection))
            }
            (Kind::DisconnectRequest, State::ReplySent | State::Established) => {
                (State::DisconnectReceived, Event::Disconnected)
            }
            (Kind::DisconnectRequest | Kind::DisconnectReply, State::DisconnectSent) => {
                (State::Closed, Event::Disconnected)
            }
            (Kind::DisconnectRequest, State::Closed) => {
                return self.send(id, Kind::DisconnectReply, Vec::new());
            }
            _ => return,
        };
        self.enter(id, next);
        self.raise(id, event);
    }

    fn on_request(&mut self, node: usize, message: Message) {
        let Peer { ip, number, .. } = message.from;
        let is_on_record = |socket: &Socket| {
            socket.node == node
                && socket.peer.is_some_and(|peer| (peer.ip, peer.number) == (ip, number))
        };
        let old = self.find_sockets(is_on_record).next();
        let is_in_timewait =
            self.nodes[node].timewait.get(&(ip, number)).is_some_and(|end| self.now() < *end);
        // A real manager knows a late copy of an earlier request by its id, and only rejects it.
        let is_superseded = |old: &Socket| {
            old.state == State::Established
                && old.peer.is_some_and(|peer| peer.id < message.from.id)
        };
        if old.is_some() || is_in_timewait || self.faults.always_stale {
            if let Some(old) = old.filter(|old| is_superseded(&self.sockets[old])) {
                self.send_until_answered(old, State::DisconnectSent, Vec::new(), MAX_RESENDS);
            }
            return self.bounce(node, &message, Kind::Reject, STALE);
        }
        let Some(listener) = self.listener(node, |bound| bound.covers(&message.service)) else {
            return self.bounce(node, &message, Kind::Reject, NO_LISTENER);
        };
        let peer = match message.service.place {
            Place::Name(_) => Place::Name(format!("pid-{node}")),
            _ => Place::Socket(SocketAddr::new(ip, number as u16)),
        };
        let ack_timeout = self.sockets[&listener].ack_timeout;
        let id = self.open(node, State::RequestReceived, (message.service, ip), ack_timeout);
        self.sockets.get_mut(&id).expect("it was just opened").peer = Some(message.from);
        self.raise(id, Event::Arrived { listener, peer });
        self.raise(id, Event::Requested(message.data));
    }
}

pub(super) fn unreachable() -> Event {
    Event::Failed(Error::new(ErrorKind::Unreachable, "the host cannot be reached"))
}

fn padded(data: &[u8], len: usize) -> Vec<u8> {
    assert!(data.len() <= len, "{} bytes of private data do not fit in {len}", data.len());
    [data, &vec![0; len - data.len()]].concat()
}
