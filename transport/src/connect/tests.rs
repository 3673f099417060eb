use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::ErrorKind;
use crate::fabric::Rejection;
use crate::ring::Ring;
use crate::terms::{Features, ProbeByte};

fn greeting() -> Greeting {
    let ring = Ring::new(16, 8192).unwrap();
    Greeting {
        as_received: Default::default(),
        protocol: Protocol::RPC,
        nonce: 0x0403_0201,
        ring,
        features: Features::default(),
        max_message_bytes: 1 << 26,
        payload: vec![9],
    }
}

const HELLO: &[u8] =
    b"SPIN\x01\x1b\x01\x01\0\0\0\0\x01\x02\x03\x04\0\0\0\x04\x10\0\0\x20\x01\x01\x09";

/// A client that has sent its hello, and that hello.
fn connecting() -> (Machine, Greeting) {
    let (mut machine, _) =
        Machine::dial(Dial::new(Place::Name("a".into()), greeting(), 1), Time::NEVER);
    let actions = machine.step(Input::Fabric(Event::Resolved), Time::default());
    let [Action::Connect(hello)] = &actions[..] else { panic!("{actions:?}") };
    (machine, hello.clone())
}

fn client_error(event: Event) -> Error {
    let actions = connecting().0.step(Input::Fabric(event), Time::default());
    let [Action::Destroy, Action::Report(error)] = &actions[..] else { panic!("{actions:?}") };
    error.clone()
}

/// What a client is told when a server gets this private data.
fn answer_to(hello: &[u8]) -> Error {
    let actions = Machine::arrived(Time::NEVER)
        .step(Input::Fabric(Event::Requested(hello.into())), Time::default());
    let [Action::Reject(refusal), Action::Destroy] = &actions[..] else { panic!("{actions:?}") };
    client_error(Event::Rejected(Rejection::Other(refusal.encode())))
}

#[test]
fn the_bytes_of_version_1_do_not_change() {
    assert_eq!(greeting().encode(Side::Client), HELLO);
    assert_eq!(greeting().encode(Side::Server), [b"SPIN\x02", &HELLO[5..]].concat());
    assert_eq!(Refusal::full("no").encode(), b"SPIN\x03\x09\x02no");
}

#[test]
fn the_feature_bits_do_not_change() {
    let features = Features {
        has_tls: false,
        allows_one_sided: false,
        can_grow: true,
        is_lean: false,
        probe_byte: Some(ProbeByte { address: 7 << 40, key: 9 }),
        mtu: Some(1024),
    };
    let hello = Greeting { features, ..greeting() };
    assert_eq!(hello.encode(Side::Client)[8..12], [0b101, 3, 0, 0]);
    assert_eq!(hello.encode(Side::Client)[HELLO.len()..], [0, 0, 0, 0, 0, 7, 0, 0, 9, 0, 0, 0]);
    assert_eq!(Greeting::parse(Side::Client, &hello.encode(Side::Client)).unwrap(), hello);
    assert_eq!(Features { is_lean: true, ..Features::default() }.bits(), 0b10);
    assert_eq!(Features { has_tls: true, ..Features::default() }.bits(), 0b1000);
    assert_eq!(Features { allows_one_sided: true, ..Features::default() }.bits(), 0b1_0000);
}

#[test]
fn padding_unknown_features_and_later_fields_are_ignored() {
    let mut later = [HELLO, &[1, 2, 3], &[0; 26]].concat();
    (later[5], later[7], later[8]) = (later[5] + 3, 9, 0xe0);
    assert_eq!(Greeting::parse(Side::Client, &later).unwrap(), greeting());
}

#[test]
fn a_wrong_version_is_told_apart_from_a_stranger() {
    let error = answer_to(&[&HELLO[..6], &[2, 3], &HELLO[8..]].concat());
    assert_eq!(error.kind(), ErrorKind::VersionMismatch);
    assert!(
        error.to_string().contains("the client speaks wire versions 2 to 3 and the server 1 to 1")
    );

    let no_window = [&HELLO[..20], &[0, 0], &HELLO[22..]].concat();
    for stranger in [&[0; 56][..], b"", b"GET / HTTP/1.1", &HELLO[..20], &no_window] {
        assert_eq!(answer_to(stranger).kind(), ErrorKind::Refused);
    }
    assert_eq!(
        client_error(Event::Rejected(Rejection::Other(b"go away".into()))).kind(),
        ErrorKind::Refused
    );
    assert_eq!(client_error(Event::Established(vec![0; 196])).kind(), ErrorKind::Protocol);
}

#[test]
fn an_empty_reject_is_a_passing_failure() {
    for data in [vec![], vec![0; 148]] {
        let error = client_error(Event::Rejected(Rejection::Other(data)));
        assert_eq!((error.kind(), error.is_lasting()), (ErrorKind::ConnectionLost, false));
    }
}

#[test]
fn a_welcome_for_another_attempt_is_not_taken() {
    let error = client_error(Event::Established(greeting().encode(Side::Server)));
    assert!(error.to_string().contains("does not answer our hello"));
}

#[test]
fn a_long_reason_is_cut_to_what_a_reject_can_carry() {
    assert_eq!(Refusal::refused("é".repeat(200)).encode().len(), 148);
}

fn input(choice: u8, hello: &Greeting) -> Input {
    Input::Fabric(match choice {
        0 => return Input::Cancelled,
        1 => return Input::Deadline,
        2 => Event::Resolved,
        3 => Event::Requested(HELLO.into()),
        4 => Event::Established(hello.encode(Side::Server)),
        5 => Event::DataArrived,
        6 => Event::Rejected(Rejection::NoListener),
        7 => Event::Rejected(Rejection::Other(Vec::new())),
        8 => Event::Disconnected,
        9 => Event::Failed(Error::lost("")),
        _ => return Input::Released { peer_left: choice == 10 },
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 5000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    /// Among them: a disconnect before connecting, twice, and after a reject.
    #[test]
    fn any_ending_in_any_state_destroys_once_and_never_under_the_worker(
        is_client: bool,
        choices in prop::collection::vec(0..12u8, 0..8),
    ) {
        let (dialling, hello) = connecting();
        let mut machine = if is_client { dialling } else { Machine::arrived(Time::NEVER) };
        let (mut worker_has_link, mut destroys, mut disconnects) = (false, 0, 0);
        // The last two always bring it to an end.
        for choice in choices.into_iter().chain([9, 11]) {
            let mut next = Some(input(choice, &hello));
            if matches!(next, Some(Input::Released { .. })) && !std::mem::take(&mut worker_has_link) {
                continue;
            }
            while let Some(input) = next.take() {
                for action in machine.step(input, Time::default()) {
                    prop_assert!(destroys == 0 || matches!(action, Action::Report(_)));
                    match action {
                        Action::HandOver { .. } => next = Some(Input::HandedOver),
                        Action::Admit(hello) => next = Some(Input::Admitted(Ok(hello))),
                        Action::Disconnect => disconnects += 1,
                        Action::Destroy => destroys += 1,
                        _ => {}
                    }
                    worker_has_link |= next.is_some();
                    prop_assert!(destroys == 0 || !worker_has_link);
                }
            }
        }
        prop_assert!(machine.is_done() && destroys == 1 && disconnects <= 1);
    }

    #[test]
    fn no_private_data_makes_the_parsers_panic(changes in prop::collection::vec((0..27usize, any::<u8>()), 0..4), len in 0..40usize) {
        let mut data = HELLO.to_vec();
        changes.into_iter().for_each(|(index, byte)| data[index] = byte);
        data.resize(len, 0);
        crate::fuzz::handshake(&data);
    }
}
