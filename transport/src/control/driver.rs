//! Joins the state machines of one fabric's connections to that fabric's manager.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::dialling::{Attempt, Connect, Outcome};
use super::{Adoption, MailboxSender, Notice, Opened};
use super::{Claim, ConnectionId, Control, Listening, Request};
use crate::address::{Address, Place};
use crate::connect::{Action, Greeting, Input, Machine, Refusal};
use crate::contain::log;
use crate::fabric::{Event, Id, Manager, WorkerId};
use crate::permit::Permit;
use crate::terms::{Features, Side};
use crate::time::{Time, Timers};
use crate::tls::{Handshake, Starter};
use crate::{Error, Result, Settings};

/// Requests, events and timers each get this many steps in a turn, so none starves the others.
const BATCH: usize = 64;

/// How often a listener whose device or address went away tries to come back.
const RELISTEN_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Driver<M> {
    pub(super) manager: M,
    pub(super) control: Control,
    pub(super) connects: BTreeMap<ConnectionId, Connect>,
    /// The outcomes of attempts that their races have yet to hear. It is empty between steps.
    pub(super) outcomes: VecDeque<Outcome>,
    connections: BTreeMap<ConnectionId, Record>,
    listeners: BTreeMap<ConnectionId, Listener>,
    /// The connection or listener that each of the fabric's live ids belongs to. An event for any
    /// other id is late, and is dropped.
    owners: BTreeMap<Id, ConnectionId>,
    pub(super) timers: Timers<ConnectionId>,
    pub(super) rng: fastrand::Rng,
    has_warned_of_mtu: bool,
}

struct Listener {
    listening: Listening,
    due: Time,
    /// The listener's id in the fabric, which is `None` while its device is away.
    id: Option<Id>,
}

/// What control keeps for one connection, or for one attempt at it.
pub(super) struct Record {
    connection_id: ConnectionId,
    /// The race that a client's connection is in, until it is handed over.
    pub attempt: Option<Attempt>,
    machine: Machine,
    due: Time,
    /// The fabric's id that is in use.
    id: Option<Id>,
    /// The fabric's id that was in use before, after [`Action::Retire`].
    retired: Option<Id>,
    peer: Address,
    settings: Settings,
    /// The listener that a server's connection came through.
    listener: Option<ConnectionId>,
    pub worker: Option<MailboxSender>,
    permit: Option<Permit>,
    /// Counts a server's connection among the handshakes under way. With TLS that lasts until its packets are
    /// sealed, and so to its end if the TLS handshake fails.
    handshake: Option<Permit>,
    /// What starts a client's TLS handshake.
    pub starter: Option<Starter>,
    /// The TLS handshake, for as long as it can take bytes.
    tls: Option<Box<Handshake>>,
}

impl<M: Manager> Driver<M> {
    pub fn new(manager: M, control: Control, seed: u64) -> Self {
        Self {
            manager,
            control,
            connects: BTreeMap::new(),
            outcomes: VecDeque::new(),
            connections: BTreeMap::new(),
            listeners: BTreeMap::new(),
            owners: BTreeMap::new(),
            timers: Timers::default(),
            rng: fastrand::Rng::with_seed(seed),
            has_warned_of_mtu: false,
        }
    }

    /// Whether it has no listener, connect or connection.
    #[cfg(feature = "sim")]
    pub fn is_empty(&self) -> bool {
        self.listeners.is_empty() && self.connects.is_empty() && self.connections.is_empty()
    }

    pub fn next_deadline(&self) -> Time {
        self.timers.next()
    }

    /// Does a bounded amount of work, and returns whether there was any.
    pub fn turn(&mut self, now: Time) -> bool {
        let mut busy = false;
        for _ in 0..BATCH {
            let Some((connection_id, request)) = self.control.0.queue.pop() else { break };
            self.on_request(connection_id, request, now);
            busy = true;
        }
        for _ in 0..BATCH {
            let Some((id, event)) = self.manager.next_event() else { break };
            self.on_event(id, event, now);
            busy = true;
        }
        for _ in 0..BATCH {
            let Some(connection_id) = self.timers.pop(now) else { break };
            self.relisten(connection_id, now);
            self.step(connection_id, Input::Deadline, now);
            busy = true;
        }
        busy
    }

    fn on_request(&mut self, connection_id: ConnectionId, request: Request, now: Time) {
        match request {
            Request::Listen(listening, reply) => {
                _ = reply.send(self.listen(connection_id, *listening))
            }
            Request::Unlisten(_done) => {
                if let Some(mut listener) = self.listeners.remove(&connection_id) {
                    self.timers.reset(connection_id, &mut listener.due, Time::NEVER);
                    self.destroy(listener.id);
                }
            }
            Request::Connect(dialling) => self.dial(connection_id, *dialling, now),
            Request::DeviceAddresses(reply) => _ = reply.send(self.manager.device_addresses()),
            Request::Registrars(reply) => _ = reply.send(self.manager.registrars()),
            Request::Step(input) => self.step(connection_id, input, now),
            Request::Handshake(bytes) => {
                if let Some(connection) = self.connections.get_mut(&connection_id) {
                    connection.continue_tls(&bytes);
                }
            }
            Request::Secured => {
                if let Some(connection) = self.connections.get_mut(&connection_id) {
                    debug_assert!(!connection.machine.is_answering(), "data has arrived before");
                    (connection.tls, connection.handshake) = (None, None);
                }
            }
        }
    }

    fn on_event(&mut self, id: Id, event: Event, now: Time) {
        if let Event::Arrived { listener, peer } = event {
            return self.arrive(id, listener, peer, now);
        }
        let Some(&connection_id) = self.owners.get(&id) else { return };
        match (self.listeners.get_mut(&connection_id), event) {
            (Some(listener), Event::Failed(cause)) => {
                log!(warn, "stopped listening on {} for now: {cause}", listener.listening.address);
                self.timers.reset(connection_id, &mut listener.due, now + RELISTEN_INTERVAL);
                let id = listener.id.take();
                self.destroy(id);
            }
            (_, event) => self.step(connection_id, Input::Fabric(event), now),
        }
    }

    fn listen(&mut self, connection_id: ConnectionId, mut listening: Listening) -> Result<Place> {
        let (id, bound) = self.manager.listen(listening.address.place(), &listening.settings)?;
        listening.address = listening.address.at(bound.clone());
        log!(info, address = %listening.address, "listening");
        self.owners.insert(id, connection_id);
        self.listeners
            .insert(connection_id, Listener { listening, due: Time::NEVER, id: Some(id) });
        Ok(bound)
    }

    fn relisten(&mut self, connection_id: ConnectionId, now: Time) {
        let Some(listening) = self.listeners.get(&connection_id).map(|old| old.listening.clone())
        else {
            return;
        };
        if self.listen(connection_id, listening).is_err()
            && let Some(listener) = self.listeners.get_mut(&connection_id)
        {
            self.timers.reset(connection_id, &mut listener.due, now + RELISTEN_INTERVAL);
        }
    }

    fn arrive(&mut self, id: Id, listener: Id, peer: Place, now: Time) {
        let listener = self.owners.get(&listener).copied();
        let Some(Listener { listening, .. }) =
            listener.and_then(|connection_id| self.listeners.get(&connection_id))
        else {
            return self.manager.destroy(id);
        };
        let (connection_id, settings) = (ConnectionId::new(), listening.settings.clone());
        let machine = Machine::arrived(now + settings.connect_timeout);
        let connection = Record::new(connection_id, machine, listening.address.at(peer), settings);
        self.owners.insert(id, connection_id);
        let mut connection = Record { id: Some(id), listener, ..connection };
        let actions = match listening.gate.begin() {
            Ok(handshake) => {
                connection.handshake = Some(handshake);
                Vec::new()
            }
            Err(refusal) => connection.machine.step(Input::Admitted(Err(refusal)), now),
        };
        self.run(connection, actions, now);
    }

    pub(super) fn step_connection(&mut self, connection_id: ConnectionId, input: Input, now: Time) {
        if let Some(mut connection) = self.connections.remove(&connection_id) {
            let actions = connection.machine.step(input, now);
            self.run(connection, actions, now);
        }
    }

    /// Carries out actions, and those that their outcomes lead to, and then files the connection.
    pub(super) fn run(&mut self, mut connection: Record, actions: Vec<Action>, now: Time) {
        let mut actions = VecDeque::from(actions);
        while let Some(action) = actions.pop_front() {
            let outcome = self.perform(&mut connection, action);
            if let Some(input) =
                outcome.unwrap_or_else(|error| Some(Input::Fabric(Event::Failed(error))))
            {
                actions.extend(connection.machine.step(input, now));
            }
        }
        let deadline = connection.machine.deadline();
        self.timers.reset(connection.connection_id, &mut connection.due, deadline);
        if !connection.machine.is_answering() && !connection.settings.has_tls() {
            connection.handshake = None;
        }
        if !connection.machine.is_done() {
            self.connections.insert(connection.connection_id, connection);
        }
    }

    fn perform(&mut self, connection: &mut Record, action: Action) -> Result<Option<Input>> {
        let connection_id = connection.connection_id;
        match action {
            Action::Resolve(place) => {
                let id = self.manager.resolve(&place, &connection.settings)?;
                self.owners.insert(id, connection_id);
                connection.id = Some(id);
            }
            Action::Connect(mut hello) => {
                let worker = connection.worker().worker_id();
                hello.features = self.prepare(connection, worker, true)?;
                self.destroy(connection.retired.take());
                self.manager.connect(connection.id(), &hello.encode(Side::Client))?;
                let patience = self.manager.patience(connection.id());
                return Ok(Some(Input::Connected { features: hello.features, patience }));
            }
            Action::ReportSilence(place) => {
                if let Some(Attempt { connect, rank }) = connection.attempt {
                    self.control.send(connect, Request::Step(Input::Silent(rank, place)));
                }
            }
            Action::HandOver { hello, welcome } => {
                welcome.expect_tls(Side::Server, hello.features.has_tls)?;
                connection.tls =
                    connection.starter.take().as_ref().map(Starter::start).transpose()?;
                self.hand_over(connection, &hello, welcome, None)?;
                connection.continue_tls(&[]);
                return Ok(Some(Input::HandedOver));
            }
            Action::Admit(hello) => {
                return Ok(Some(Input::Admitted(self.admit(connection, hello))));
            }
            Action::Accept(welcome) => {
                self.manager.accept(connection.id(), &welcome.encode(Side::Server))?
            }
            Action::Reject(refusal) => {
                self.manager.reject(connection.id(), &refusal.encode());
                log!(warn, "turned {} away: {}", connection.peer, Error::from(refusal));
            }
            Action::Notify => self.manager.notify(connection.id()),
            Action::Disconnect => self.manager.disconnect(connection.id()),
            Action::Retire => {
                let connection_id =
                    connection.attempt.map_or(connection_id, |attempt| attempt.connect);
                log!(debug, connection = %connection_id, peer = %connection.peer, "trying again");
                self.owners.remove(&connection.id());
                self.destroy(std::mem::replace(&mut connection.retired, connection.id.take()));
            }
            Action::Destroy => {
                self.destroy(connection.id.take());
                self.destroy(connection.retired.take());
            }
            Action::Report(cause) => match connection.attempt {
                Some(attempt) => self.outcomes.push_back((attempt, Err(cause))),
                None => connection.worker().post(Notice::Ended(connection_id, cause)),
            },
        }
        Ok(None)
    }

    fn admit(&mut self, connection: &mut Record, hello: Greeting) -> Result<Greeting, Refusal> {
        let listener =
            connection.listener.and_then(|connection_id| self.listeners.get(&connection_id));
        let Listener { listening, .. } =
            listener.ok_or_else(|| Refusal::stopping("it has stopped listening"))?;
        hello.expect(listening.protocol)?;
        hello.expect_tls(Side::Client, listening.tls.is_some())?;
        let admission =
            listening.gate.admit(&hello.payload, self.manager.numa_node(connection.id()))?;
        connection.tls = listening.tls.as_ref().map(Starter::start).transpose()?;

        let worker = admission.worker.worker_id();
        let welcome = Greeting {
            ring: connection.settings.ring(M::RING),
            features: self.prepare(connection, worker, hello.features.can_grow)?,
            max_message_bytes: connection.settings.max_message_size as u32,
            payload: admission.payload,
            as_received: Default::default(),
            ..hello
        };
        (connection.worker, connection.permit) = (Some(admission.worker), Some(admission.permit));
        self.hand_over(connection, &welcome, hello, Some(admission.tag))?;
        Ok(welcome)
    }

    /// Makes the queue pair, and returns what to offer the peer: the fabric's features, and those of TLS.
    fn prepare(
        &mut self,
        connection: &Record,
        worker: WorkerId,
        may_grow: bool,
    ) -> Result<Features> {
        let settings = &connection.settings;
        let (ring, may_be_lean) = (settings.ring(M::RING), settings.may_be_lean() && may_grow);
        let features = self.manager.prepare(connection.id(), worker, ring, may_be_lean)?;
        let has_tls = settings.has_tls();
        Ok(Features { has_tls, allows_one_sided: has_tls && !settings.seals_loans(), ..features })
    }

    /// Gives the link to the worker. From here on, nothing is destroyed until the worker lets go.
    fn hand_over(
        &mut self,
        connection: &mut Record,
        ours: &Greeting,
        theirs: Greeting,
        tag: Option<u64>,
    ) -> Result<()> {
        let side = if tag.is_some() { Side::Server } else { Side::Client };
        let terms = ours.agree(side, &theirs);
        let (sent, heard) = (ours.encode(side), theirs.as_received.0);
        let greetings = if side == Side::Client { [sent, heard] } else { [heard, sent] }.concat();
        let link = self.manager.link(connection.id(), &terms)?;
        if let Some(mtu) = terms.narrow_mtu()
            && !std::mem::replace(&mut self.has_warned_of_mtu, true)
        {
            log!(
                warn,
                "the server's RoCE MTU is {mtu}, below its client's, so packets and transfers \
                 with {} are cut to that, which is slow; give both hosts the same MTU",
                connection.peer
            );
        }
        self.win_race(connection);
        let farewell = Input::Released { peer_left: false };
        let claim = Claim::new(self.control.clone(), connection.connection_id, farewell);
        let opened = Opened {
            peer: connection.peer.clone(),
            payload: theirs.payload,
            tag,
            max_message_bytes: terms.max_message_bytes,
            connect_timeout: connection.settings.connect_timeout,
            certificates: Default::default(),
        };
        let settings = connection.settings.clone();
        let adoption = Adoption { link, claim, terms, settings, opened, greetings };
        connection.worker().post(Notice::Adopt(Box::new(adoption)));
        Ok(())
    }

    /// Moves a client's connection to the connection id that its worker knows the connect by.
    fn win_race(&mut self, connection: &mut Record) {
        let Some(attempt) = connection.attempt.take() else { return };
        self.timers.reset(connection.connection_id, &mut connection.due, Time::NEVER);
        connection.connection_id = attempt.connect;
        self.owners.insert(connection.id(), attempt.connect);
        self.outcomes.push_back((attempt, Ok(())));
    }

    fn destroy(&mut self, id: Option<Id>) {
        if let Some(id) = id {
            self.owners.remove(&id);
            self.manager.destroy(id);
        }
    }
}

impl Record {
    pub fn new(
        connection_id: ConnectionId,
        machine: Machine,
        peer: Address,
        settings: Settings,
    ) -> Self {
        Self {
            connection_id,
            attempt: None,
            machine,
            due: Time::NEVER,
            id: None,
            retired: None,
            peer,
            settings,
            listener: None,
            worker: None,
            permit: None,
            handshake: None,
            starter: None,
            tls: None,
        }
    }

    /// Gives the TLS handshake the peer's next bytes, and tells the worker what has come of them.
    fn continue_tls(&mut self, bytes: &[u8]) {
        let Some(step) = self.tls.as_mut().map(|tls| tls.take(bytes)) else { return };
        match (&step.outcome, self.listener) {
            (Some(Err(cause)), Some(_)) => log!(warn, "turned {} away: {cause}", self.peer),
            (None, _) if step.output.is_empty() => return,
            _ => {}
        }
        // A client that has finished may yet get an alert about its certificate.
        self.tls.take_if(|_| {
            step.outcome.as_ref().is_some_and(|outcome| outcome.is_err() || self.listener.is_some())
        });
        self.worker().post(Notice::Handshake(self.connection_id, Box::new(step)));
    }

    fn id(&self) -> Id {
        self.id.expect("the machine acts on an id only between resolve or arrival and destroy")
    }

    fn worker(&self) -> &MailboxSender {
        self.worker
            .as_ref()
            .expect("a client always has a worker, and a server once it is admitted")
    }
}
