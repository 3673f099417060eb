//! The settings that an address can carry, and how people write their values.

use std::time::Duration;

use super::Scheme;
use crate::{Idle, Settings};

/// All that a query can say.
#[derive(Default)]
pub(super) struct Options {
    pub settings: Settings,
    pub worker: Option<u16>,
    pub timeout: Option<Duration>,
}

/// Reads a key's value into the options, or returns `None` if it cannot read the value.
type Setter = fn(&mut Options, &str) -> Option<()>;

const DURATION: &str = "a time with its unit, as in 5s or 200ms";
const SIZE: &str = "a size, as in 4096 or 8KiB";

const PATH: &str = "the path of a PEM file";

/// Each key, what it takes, and where that goes.
const KEYS: [(&str, &str, Setter); 21] = [
    ("worker", "an index, as in ?worker=0", |o, v| set(&mut o.worker, v.parse().ok().map(Some))),
    ("timeout", DURATION, |o, v| set(&mut o.timeout, duration(v).map(Some))),
    ("tos", "a number from 0 to 255, as in 106 or 0x6a", |o, v| {
        set(&mut o.settings.tos, byte(v).map(Some))
    }),
    ("source", "an IP address of this host, without a port", |o, v| {
        set(&mut o.settings.source, v.trim_matches(['[', ']']).parse().ok().map(Some))
    }),
    ("connect_timeout", DURATION, |o, v| set(&mut o.settings.connect_timeout, duration(v))),
    ("close_timeout", DURATION, |o, v| set(&mut o.settings.close_timeout, duration(v))),
    ("keep_alive", DURATION, |o, v| set(&mut o.settings.keep_alive, duration(v))),
    ("ack_timeout", DURATION, |o, v| set(&mut o.settings.ack_timeout, duration(v))),
    ("window", "a number of packets", |o, v| set(&mut o.settings.window, v.parse().ok().map(Some))),
    ("shared_receives", "`true` or `false`", |o, v| {
        set(&mut o.settings.shared_receives, v.parse().ok().map(Some))
    }),
    ("slot_size", SIZE, |o, v| set(&mut o.settings.slot_size, size(v).map(Some))),
    ("max_message_size", SIZE, |o, v| set(&mut o.settings.max_message_size, size(v))),
    ("rails", "a number of devices", |o, v| set(&mut o.settings.rails, v.parse().ok())),
    ("idle", "`spin`, `sleep`, or how long to spin first, as in 1ms", |o, v| {
        set(&mut o.settings.idle, idle(v).map(Some))
    }),
    ("control_core", "the number of a core", |o, v| {
        set(&mut o.settings.control_core, v.parse().ok().map(Some))
    }),
    ("any_user", "`true` or `false`", |o, v| set(&mut o.settings.any_user, v.parse().ok())),
    ("tls_cert", PATH, |o, v| set(&mut o.settings.tls.cert, text(v))),
    ("tls_key", PATH, |o, v| set(&mut o.settings.tls.key, text(v))),
    ("tls_ca", PATH, |o, v| set(&mut o.settings.tls.ca, text(v))),
    ("tls_name", "a DNS name or an IP address", |o, v| set(&mut o.settings.tls.name, text(v))),
    ("unencrypted_transfers", "`true` or `false`", |o, v| {
        set(&mut o.settings.unencrypted_transfers, v.parse().ok())
    }),
];

fn set<T>(field: &mut T, value: Option<T>) -> Option<()> {
    value.map(|value| *field = value)
}

/// Checks a query, and returns it in its plain form: lower case, and without spaces, but for paths.
pub(super) fn normalize(scheme: Scheme, query: &str) -> Result<String, String> {
    let mut pairs: Vec<(String, String)> = Vec::new();
    for pair in query.split('&').filter(|pair| !pair.trim().is_empty()) {
        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
        let key = key.trim().to_ascii_lowercase().replace('-', "_");
        let is_path = KEYS.iter().any(|(known, takes, _)| *known == key && *takes == PATH);
        let value = if is_path {
            value.trim().into()
        } else {
            value.trim().to_ascii_lowercase().replace(' ', "")
        };
        if pairs.iter().any(|(known, _)| *known == key) {
            return Err(format!("`{key}` is given twice"));
        }
        if scheme == Scheme::Shm && (key == "tos" || key == "source") {
            return Err(format!("`{key}` means nothing on shm; remove it"));
        }
        if scheme != Scheme::Rdma && key == "rails" {
            return Err("`rails` means something only on rdma; remove it".into());
        }
        pairs.push((key, value));
    }
    let query =
        pairs.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join("&");
    let options = apply(&query, Settings::default())?;
    options.settings.validate().map(|()| query).map_err(|error| error.to_string())
}

/// Puts a query in its plain form on top of `settings`.
pub(super) fn apply(query: &str, settings: Settings) -> Result<Options, String> {
    let mut options = Options { settings, ..Options::default() };
    for (key, value) in query.split('&').filter_map(|pair| pair.split_once('=')) {
        let Some((_, takes, set)) = KEYS.iter().find(|(known, ..)| *known == key) else {
            let known = KEYS.map(|(key, ..)| key).join(", ");
            return Err(format!("unknown key {key:?}; the known ones are {known}"));
        };
        set(&mut options, value).ok_or_else(|| format!("`{key}` takes {takes}"))?;
    }
    Ok(options)
}

fn text<T: for<'a> From<&'a str>>(text: &str) -> Option<Option<T>> {
    (!text.is_empty()).then(|| Some(text.into()))
}

fn split_unit(text: &str) -> (&str, &str) {
    text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()))
}

fn duration(text: &str) -> Option<Duration> {
    let (number, unit) = split_unit(text);
    let units_per_second = match unit {
        "us" | "µs" => 1e6,
        "ms" => 1e3,
        "s" => 1.0,
        "m" | "min" => 1.0 / 60.0,
        _ => return None,
    };
    Duration::try_from_secs_f64(number.parse::<f64>().ok()? / units_per_second).ok()
}

fn size(text: &str) -> Option<usize> {
    let (number, unit) = split_unit(text);
    let shift = match unit {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        _ => return None,
    };
    number.parse::<usize>().ok()?.checked_mul(1 << shift)
}

fn byte(text: &str) -> Option<u8> {
    text.strip_prefix("0x").map_or_else(|| text.parse(), |hex| u8::from_str_radix(hex, 16)).ok()
}

fn idle(text: &str) -> Option<Idle> {
    match text {
        "spin" => Some(Idle::Spin),
        "sleep" => Some(Idle::SLEEP),
        _ => duration(text).map(Idle::SleepAfter),
    }
}
