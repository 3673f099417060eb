//! The loans in the arguments that are being encoded. serde cannot pass a value its call, so a
//! thread-local does.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;

use spinrpc_transport::engine::Loan;

use crate::{Error, ErrorKind, Result};

/// The most loans in one request or item.
pub(crate) const MAX_LOANS: u16 = 1024;

/// What becomes of a loan that is serialized: one of the modes below, plus a count. As one word, it
/// costs a call without loans next to nothing.
type Numbering = u32;

const COUNT: Numbering = 0xffff;
const REFUSED: Numbering = 0;
/// The loan joins the call, which has the count so far.
const LENDING: Numbering = 1 << 16;
/// The loan's value is only being looked at. The count is of the loans that have been.
const COUNTING: Numbering = 2 << 16;
/// The loan's value is being written again, and the count is the number that it had the first time.
const REPEATING: Numbering = 3 << 16;

thread_local! {
    static NUMBERING: Cell<Numbering> = const { Cell::new(REFUSED) };
    /// It holds no memory between calls. So it needs no destructor, and works in those of other
    /// thread-locals.
    static LOANS: RefCell<ManuallyDrop<Vec<Loan>>> = const { RefCell::new(ManuallyDrop::new(Vec::new())) };
}

/// Puts the outer numbering back, also after a panic, which would otherwise strand the loans.
struct Scope<'a> {
    outer: Numbering,
    loans: Option<&'a mut Vec<Loan>>,
}

impl Drop for Scope<'_> {
    #[inline]
    fn drop(&mut self) {
        let inner = NUMBERING.replace(self.outer);
        if let Some(loans) = &mut self.loans
            && inner as u16 > 0
        {
            take(loans, inner as u16);
        }
    }
}

#[cold]
fn take(into: &mut Vec<Loan>, count: u16) {
    LOANS.with_borrow_mut(|loans| {
        let first = loans.len() - usize::from(count);
        into.extend(loans.drain(first..));
        loans.shrink_to_fit();
    });
}

/// Runs `encode`, and adds to `loans` those that it came across. Unless it `may_lend`, they are refused.
#[inline]
pub(crate) fn collect<T>(loans: &mut Vec<Loan>, may_lend: bool, encode: impl FnOnce() -> T) -> T {
    let outer = NUMBERING.replace(if may_lend { LENDING } else { REFUSED });
    let _scope = Scope { outer, loans: Some(loans) };
    encode()
}

/// Runs `serialize` without lending anything, and also returns how many loans it came across.
pub(super) fn count<T>(serialize: impl FnOnce() -> T) -> (T, u16) {
    let _scope = Scope { outer: NUMBERING.replace(COUNTING), loans: None };
    (serialize(), NUMBERING.get() as u16)
}

/// Runs `encode` on the value that has lent the last `count` loans, which keep their numbers.
pub(super) fn repeat<T>(count: u16, encode: impl FnOnce() -> T) -> T {
    let lent = if NUMBERING.get() & !COUNT == LENDING { NUMBERING.get() as u16 } else { count };
    let numbering = REPEATING | Numbering::from(lent.saturating_sub(count));
    let _scope = Scope { outer: NUMBERING.replace(numbering), loans: None };
    encode()
}

/// Adds a loan to the call that is being encoded, and returns its number.
pub(crate) fn add(loan: impl FnOnce() -> Result<Loan>) -> Result<u16> {
    let (mode, count) = (NUMBERING.get() & !COUNT, NUMBERING.get() as u16);
    if mode == REFUSED {
        let message =
            "only a client can lend memory, and not in a one-way message; a server can export it";
        return Err(Error::new(ErrorKind::NotLent, message));
    }
    if mode == LENDING {
        if count == MAX_LOANS {
            let message = format!("a call or an item has at most {MAX_LOANS} loans");
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        let loan = loan()?;
        LOANS.with_borrow_mut(|loans| loans.push(loan));
    }
    NUMBERING.set(mode | Numbering::from(count.saturating_add(1)));
    Ok(if mode == COUNTING { 0 } else { count })
}
