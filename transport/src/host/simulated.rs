//! What the simulator provides in place of the operating system.

use std::sync::atomic::AtomicU64;
use std::time::Instant;

use super::Host;
use crate::Result;
use crate::address::{Address, Place, Scheme};
use crate::control::Control;
use crate::fabric::meter::Meters;
use crate::time::Time;

#[cfg(feature = "sim")]
thread_local! {
    /// The simulated host that this thread's code runs on for now.
    pub(crate) static INSTALLED: std::cell::RefCell<Option<Host>> = const { std::cell::RefCell::new(None) };
}

/// Lends the simulated host of the calling code to `read`, if there is one.
#[cfg(feature = "sim")]
#[inline]
pub(super) fn with_installed<T>(read: impl FnOnce(&Host) -> T) -> Option<T> {
    INSTALLED.try_with(|host| host.borrow().as_ref().map(read)).ok()?
}

#[cfg(not(feature = "sim"))]
#[inline]
pub(super) fn with_installed<T>(_: impl FnOnce(&Host) -> T) -> Option<T> {
    None
}

/// Lends the calling thread to `read`, if it is a simulated one.
#[inline]
pub(super) fn with_thread<T>(read: impl FnOnce(&dyn SimulatedThread) -> T) -> Option<T> {
    with_installed(|host| host.simulation().map(read))?
}

/// What a simulated thread says as it lets the others run. It decides how far time may then move.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pause {
    /// The thread has done something, which may have made work for others.
    Busy,
    /// The thread has nothing to do before this time, unless something else happens.
    Idle(Time),
    /// The thread polls for something, and cannot say until when.
    Polling,
}

/// A thread of a simulated process.
pub(crate) trait SimulatedThread: Send + Sync {
    fn id(&self) -> u64;

    /// The instant that stands for the start of virtual time.
    fn start(&self) -> Instant;

    fn random(&self) -> u64;

    fn serials(&self) -> &AtomicU64;

    fn look_up(&self, place: &Place) -> Result<Vec<Place>>;

    /// The name of the host that a peer's address belongs to.
    fn name_of(&self, peer: &Address) -> String;

    fn control(&self, scheme: Scheme) -> Control;

    fn meters(&self) -> &Meters;

    /// Starts another thread of the process, and returns its id.
    fn spawn(&self, name: &str, body: Box<dyn FnOnce()>) -> Result<u64>;

    /// Lets the other threads run, and time move.
    ///
    /// If the process has crashed, the thread unwinds from here.
    fn pause(&self, pause: Pause);

    /// Whether the simulation still exists. A value that was made in it may be dropped later.
    fn can_pause(&self) -> bool;

    fn has_crashed(&self) -> bool;

    /// Unwinds the thread if its process has crashed.
    fn unwind_if_crashed(&self);

    /// Takes the news of a panic in the user's code that the library has caught, and returns whether that is
    /// the simulation's to deal with.
    fn note_panic(&self, message: &str) -> bool;

    /// Whether the history is being kept, and this thread belongs in it.
    fn is_recorded(&self) -> bool;

    /// Adds a line to the history.
    fn record(&self, line: String);

    /// Lists something that the thread waits for, and returns its number. With `is_shown` it also gets a
    /// line in the history, and so does its end.
    fn begin(&self, what: String, is_shown: bool) -> u64;

    /// Takes that off the list.
    #[cfg(feature = "sim")]
    fn end(&self, number: u64, how: &str);
}
