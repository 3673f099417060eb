//! The seeds that the environment asks for.

use std::ops::RangeInclusive;

pub(super) const VARIABLE: &str = "SPINRPC_SEEDS";

/// `None` if the variable is unset or empty.
pub(super) fn chosen() -> Option<RangeInclusive<u64>> {
    let text = std::env::var_os(VARIABLE)?.to_string_lossy().replace([' ', '_'], "");
    let invalid =
        || panic!("{VARIABLE} is {text:?}; write one seed, as in 7, or a range, as in 0..1000");
    (!text.is_empty()).then(|| parse(text.trim()).unwrap_or_else(invalid))
}

fn parse(text: &str) -> Option<RangeInclusive<u64>> {
    let Some((first, end)) = text.split_once("..") else {
        return text.parse().ok().map(|seed| seed..=seed);
    };
    let last = match end.strip_prefix('=') {
        Some(last) => last.parse().ok()?,
        None => end.parse::<u64>().ok()?.checked_sub(1)?,
    };
    Some(first.parse().ok()?..=last).filter(|seeds| !seeds.is_empty())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_seed_or_a_range_is_read_as_rust_writes_it() {
        let texts = ["7", "0..10", "3..=4", "5..5", "0..0", "x", "1..", "-1"];
        assert_eq!(
            texts.map(super::parse),
            [Some(7..=7), Some(0..=9), Some(3..=4), None, None, None, None, None]
        );
    }
}
