//! Joins the state machines of one fabric's connections to that fabric's manager.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::dialling::{Attempt, Connect, Outcome};
use super::{Claim, Control, Listening, Request, Ticket};
use crate::address::{Address, Place};
use crate::channel::Side;
use crate::connect::{Action, Greeting, Input, Machine, Refusal};
use crate::contain::log;
use crate::endpoint::{Adoption, Home, Notice, Opened};
use crate::fabric::{Event, Id, Manager};
use crate::time::{Time, Timers};
use crate::{Error, Result, Settings};

/// Requests, events and timers each get this many steps in a turn, so none starves the others.
const BATCH: usize = 64;

/// How often a listener whose device or address went away tries to come back.
const RELISTEN_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Driver<M> {
    pub(super) manager: M,
    pub(super) control: Control,
    pub(super) connects: BTreeMap<Ticket, Connect>,
    /// The outcomes of attempts that their races have yet to hear. It is empty between steps.
    pub(super) outcomes: VecDeque<Outcome>,
    connections: BTreeMap<Ticket, Connection>,
    listeners: BTreeMap<Ticket, Listener>,
    /// Whom each live id belongs to. An event for any other id is late, and is dropped.
    owners: BTreeMap<Id, Ticket>,
    pub(super) timers: Timers<Ticket>,
    pub(super) rng: fastrand::Rng,
}

struct Listener {
    listening: Listening,
    due: Time,
    /// `None` while its device is away.
    id: Option<Id>,
}

pub(super) struct Connection {
    ticket: Ticket,
    /// The race that a client's connection is in, until it is handed over.
    pub attempt: Option<Attempt>,
    machine: Machine,
    due: Time,
    /// The id in use.
    id: Option<Id>,
    /// The id before it, after [`Action::Retire`].
    retired: Option<Id>,
    peer: Address,
    settings: Settings,
    /// The listener that a server's connection came through.
    listener: Option<Ticket>,
    pub home: Option<Home>,
    seat: Option<Arc<()>>,
    /// Counts a server's connection among the handshakes under way.
    handshake: Option<Arc<()>>,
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
        }
    }

    pub fn manager(&self) -> &M {
        &self.manager
    }

    pub fn next_deadline(&self) -> Time {
        self.timers.next()
    }

    /// Does a bounded amount of work, and returns whether there was any.
    pub fn turn(&mut self, now: Time) -> bool {
        let mut busy = false;
        for _ in 0..BATCH {
            let Some((ticket, request)) = self.control.0.queue.pop() else { break };
            self.on_request(ticket, request, now);
            busy = true;
        }
        for _ in 0..BATCH {
            let Some((id, event)) = self.manager.next_event() else { break };
            self.on_event(id, event, now);
            busy = true;
        }
        for _ in 0..BATCH {
            let Some(ticket) = self.timers.pop(now) else { break };
            self.relisten(ticket, now);
            self.step(ticket, Input::Deadline, now);
            busy = true;
        }
        busy
    }

    fn on_request(&mut self, ticket: Ticket, request: Request, now: Time) {
        match request {
            Request::Listen(listening, reply) => _ = reply.send(self.listen(ticket, *listening)),
            Request::Unlisten(_done) => {
                if let Some(mut listener) = self.listeners.remove(&ticket) {
                    self.timers.reset(ticket, &mut listener.due, Time::NEVER);
                    self.destroy(listener.id);
                }
            }
            Request::Connect(dialling) => self.dial(ticket, *dialling, now),
            Request::Step(input) => self.step(ticket, input, now),
        }
    }

    fn on_event(&mut self, id: Id, event: Event, now: Time) {
        if let Event::Arrived { listener, peer } = event {
            return self.arrive(id, listener, peer, now);
        }
        let Some(&ticket) = self.owners.get(&id) else { return };
        match (self.listeners.get_mut(&ticket), event) {
            (Some(listener), Event::Failed(cause)) => {
                log!(warn, "stopped listening on {} for now: {cause}", listener.listening.address);
                self.timers.reset(ticket, &mut listener.due, now + RELISTEN_INTERVAL);
                let id = listener.id.take();
                self.destroy(id);
            }
            (_, event) => self.step(ticket, Input::Fabric(event), now),
        }
    }

    fn listen(&mut self, ticket: Ticket, mut listening: Listening) -> Result<Place> {
        let (id, bound) = self.manager.listen(listening.address.place(), &listening.settings)?;
        listening.address = listening.address.at(bound.clone());
        log!(info, address = %listening.address, "listening");
        self.owners.insert(id, ticket);
        self.listeners.insert(ticket, Listener { listening, due: Time::NEVER, id: Some(id) });
        Ok(bound)
    }

    fn relisten(&mut self, ticket: Ticket, now: Time) {
        let Some(listening) = self.listeners.get(&ticket).map(|old| old.listening.clone()) else {
            return;
        };
        if self.listen(ticket, listening).is_err()
            && let Some(listener) = self.listeners.get_mut(&ticket)
        {
            self.timers.reset(ticket, &mut listener.due, now + RELISTEN_INTERVAL);
        }
    }

    fn arrive(&mut self, id: Id, listener: Id, peer: Place, now: Time) {
        let listener = self.owners.get(&listener).copied();
        let Some(Listener { listening, .. }) =
            listener.and_then(|ticket| self.listeners.get(&ticket))
        else {
            return self.manager.destroy(id);
        };
        let (ticket, settings) = (Ticket::new(), listening.settings.clone());
        let machine = Machine::arrived(now + settings.connect_timeout);
        let connection = Connection::new(ticket, machine, listening.address.at(peer), settings);
        self.owners.insert(id, ticket);
        let mut connection = Connection { id: Some(id), listener, ..connection };
        let actions = match listening.gate.begin() {
            Ok(handshake) => {
                connection.handshake = Some(handshake);
                Vec::new()
            }
            Err(refusal) => connection.machine.step(Input::Admitted(Err(refusal)), now),
        };
        self.run(connection, actions, now);
    }

    fn step(&mut self, ticket: Ticket, input: Input, now: Time) {
        if self.connects.contains_key(&ticket) {
            self.step_race(ticket, input, now);
        } else {
            self.step_connection(ticket, input, now);
        }
        self.settle_races(now);
    }

    pub(super) fn step_connection(&mut self, ticket: Ticket, input: Input, now: Time) {
        if let Some(mut connection) = self.connections.remove(&ticket) {
            let actions = connection.machine.step(input, now);
            self.run(connection, actions, now);
        }
    }

    /// Carries out actions, and those that their outcomes lead to, and then files the connection.
    pub(super) fn run(&mut self, mut connection: Connection, actions: Vec<Action>, now: Time) {
        let mut actions = VecDeque::from(actions);
        while let Some(action) = actions.pop_front() {
            let outcome = self.perform(&mut connection, action);
            if let Some(input) =
                outcome.unwrap_or_else(|error| Some(Input::Fabric(Event::Failed(error))))
            {
                actions.extend(connection.machine.step(input, now));
            }
        }
        self.timers.reset(connection.ticket, &mut connection.due, connection.machine.deadline());
        connection.handshake.take_if(|_| !connection.machine.is_answering());
        if !connection.machine.is_done() {
            self.connections.insert(connection.ticket, connection);
        }
    }

    fn perform(&mut self, connection: &mut Connection, action: Action) -> Result<Option<Input>> {
        let ticket = connection.ticket;
        match action {
            Action::Resolve(place) => {
                let id = self.manager.resolve(&place, &connection.settings)?;
                self.owners.insert(id, ticket);
                connection.id = Some(id);
            }
            Action::Connect(hello) => {
                self.manager.prepare(connection.id(), connection.home().worker(), hello.ring)?;
                self.destroy(connection.retired.take());
                self.manager.connect(connection.id(), &hello.encode(Side::Client))?;
            }
            Action::HandOver { hello, welcome } => {
                self.hand_over(connection, &hello, welcome, None)?;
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
                let ticket = connection.attempt.map_or(ticket, |attempt| attempt.connect);
                log!(debug, connection = %ticket, peer = %connection.peer, "trying again");
                self.owners.remove(&connection.id());
                self.destroy(std::mem::replace(&mut connection.retired, connection.id.take()));
            }
            Action::Destroy => {
                self.destroy(connection.id.take());
                self.destroy(connection.retired.take());
            }
            Action::Report(cause) => match connection.attempt {
                Some(attempt) => self.outcomes.push_back((attempt, Err(cause))),
                None => connection.home().post(Notice::Ended(ticket, cause)),
            },
        }
        Ok(None)
    }

    fn admit(&mut self, connection: &mut Connection, hello: Greeting) -> Result<Greeting, Refusal> {
        let listener = connection.listener.and_then(|ticket| self.listeners.get(&ticket));
        let Listener { listening, .. } =
            listener.ok_or_else(|| Refusal::stopping("it has stopped listening"))?;
        hello.expect(listening.protocol)?;
        let admission = listening.gate.admit(&hello.payload)?;
        let welcome = Greeting {
            ring: connection.settings.ring(M::RING),
            max_message_bytes: connection.settings.max_message_size as u32,
            payload: admission.payload,
            ..hello
        };
        self.manager.prepare(connection.id(), admission.home.worker(), welcome.ring)?;
        (connection.home, connection.seat) = (Some(admission.home), Some(admission.seat));
        self.hand_over(connection, &welcome, hello, Some(admission.tag))?;
        Ok(welcome)
    }

    /// Gives the link to the worker. From here on, nothing is destroyed until the worker lets go.
    fn hand_over(
        &mut self,
        connection: &mut Connection,
        ours: &Greeting,
        theirs: Greeting,
        tag: Option<u64>,
    ) -> Result<()> {
        let terms = ours.agree(if tag.is_some() { Side::Server } else { Side::Client }, &theirs);
        let link = self.manager.link(connection.id(), theirs.ring)?;
        self.win_race(connection);
        let claim = Claim::new(
            self.control.clone(),
            connection.ticket,
            Input::Released { peer_left: false },
        );
        let opened = Opened {
            peer: connection.peer.clone(),
            payload: theirs.payload,
            tag,
            max_message_bytes: terms.max_message_bytes,
            connect_timeout: connection.settings.connect_timeout,
        };
        let settings = connection.settings.clone();
        connection.home().post(Notice::Adopt(Box::new(Adoption {
            link,
            claim,
            terms,
            settings,
            opened,
        })));
        Ok(())
    }

    /// Moves a client's connection to the ticket that its worker knows the connect by.
    fn win_race(&mut self, connection: &mut Connection) {
        let Some(attempt) = connection.attempt.take() else { return };
        self.timers.reset(connection.ticket, &mut connection.due, Time::NEVER);
        connection.ticket = attempt.connect;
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

impl Connection {
    pub fn new(ticket: Ticket, machine: Machine, peer: Address, settings: Settings) -> Self {
        Self {
            ticket,
            attempt: None,
            machine,
            due: Time::NEVER,
            id: None,
            retired: None,
            peer,
            settings,
            listener: None,
            home: None,
            seat: None,
            handshake: None,
        }
    }

    fn id(&self) -> Id {
        self.id.expect("the machine acts on an id only between resolve or arrival and destroy")
    }

    fn home(&self) -> &Home {
        self.home.as_ref().expect("a client always has a worker, and a server once it is admitted")
    }
}
