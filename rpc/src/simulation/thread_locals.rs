//! The thread-locals that are set while a handler runs. Simulated threads share the real thread's, so one that
//! pauses inside a handler takes its values along.

use std::any::Any;
use std::rc::Rc;

use crate::Bytes;
use crate::codec::sharing::MESSAGE;
use crate::session::DECODING;
use crate::trace::{CURRENT, TraceContext};

struct SetAside {
    trace: Option<Rc<TraceContext>>,
    message: Option<Bytes>,
    decoding: Option<u64>,
}

/// Takes the values out, until the result is dropped.
pub(super) fn set_aside() -> Option<Box<dyn Any>> {
    let (trace, decoding) = (CURRENT.take(), DECODING.take());
    let message = MESSAGE.with_borrow_mut(|message| message.take());
    let is_any = trace.is_some() || message.is_some() || decoding.is_some();
    is_any.then(|| Box::new(SetAside { trace, message, decoding }) as _)
}

impl Drop for SetAside {
    fn drop(&mut self) {
        CURRENT.set(self.trace.take());
        MESSAGE.with_borrow_mut(|message| **message = self.message.take());
        DECODING.set(self.decoding);
    }
}
