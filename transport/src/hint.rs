//! A hint for the compiler's layout of the path of a call.

/// Marks the branch that calls it as rare.
///
/// Without a hint the compiler takes each branch to go either way. After a dozen checks it then believes that
/// the usual path is never reached, and neither inlines there nor keeps values in registers.
#[cold]
#[inline]
pub fn rarely<T>(value: T) -> T {
    value
}
