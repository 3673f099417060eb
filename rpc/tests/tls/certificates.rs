//! PEM files in addresses, and what is said when they are wrong.

use std::path::PathBuf;
use std::{fs, process};

use spinrpc::ErrorKind::{InvalidAddress, InvalidSettings, Tls};
use spinrpc::{Connection, Pool, Result, Server, SharedConnection};

use crate::pki::{Ca, Identity};
use crate::{VaultClient, fails, vault};

/// A folder of PEM files. `ca` has signed `server` and `client`.
struct Files {
    folder: PathBuf,
    ca: Ca,
    client: Identity,
}

impl Files {
    fn new(test: &str) -> Self {
        let folder = std::env::temp_dir().join(format!("Spinrpc TLS {} {test}", process::id()));
        fs::create_dir_all(&folder).unwrap();
        let ca = Ca::new("ours");
        let this = Self { folder, client: ca.issue(&["client"]), ca };
        this.write("ca", &this.ca.0.pem());
        this.store("client", &this.client);
        this.store("server", &this.ca.issue(&["localhost", "127.0.0.1"]));
        this
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.folder.join(name), text).unwrap();
    }

    fn store(&self, name: &str, identity: &Identity) {
        self.write(name, &identity.certificate.pem());
        self.write(&format!("{name}.key"), &identity.key.serialize_pem());
    }

    /// `files` is a certificate, a key and a CA, any of which may be empty.
    fn query(&self, files: [&str; 3]) -> String {
        let pairs = ["tls_cert", "tls_key", "tls_ca"]
            .into_iter()
            .zip(files)
            .filter(|(_, name)| !name.is_empty());
        pairs.map(|(key, name)| format!("{key}={}&", self.folder.join(name).display())).collect()
    }

    fn serve(&self, files: [&str; 3]) -> Result<Server> {
        vault().listen(format!("tcp://127.0.0.1:0?{}idle=sleep", self.query(files))).start()
    }

    fn whoami(&self, server: &Server, files: [&str; 3], more: &str) -> Result<Option<Vec<u8>>> {
        VaultClient::connect(format!("{}?{}{more}", server.addresses()[0], self.query(files)))?
            .whoami()
            .wait()
    }
}

impl Drop for Files {
    fn drop(&mut self) {
        fs::remove_dir_all(&self.folder).unwrap();
    }
}

const SERVER: [&str; 3] = ["server", "server.key", "ca"];
const CLIENT: [&str; 3] = ["client", "client.key", "ca"];
const ANONYMOUS: [&str; 3] = ["", "", "ca"];

#[test]
fn files_work_as_people_save_them_and_a_ca_makes_a_server_require_certificates() {
    let files = Files::new("saved");
    let (mutual, open) =
        (files.serve(SERVER).unwrap(), files.serve(["server", "server.key", ""]).unwrap());
    let both = format!(
        "\u{feff}subject=client\n{}\n{}",
        files.client.key.serialize_pem(),
        files.client.certificate.pem()
    );
    files.write("Both", &both.replace('\n', " \r\n    "));
    for client in [CLIENT, ["Both", "Both", "ca"]] {
        assert_eq!(
            files.whoami(&mutual, client, "TLS-Name = LocalHost").unwrap().unwrap(),
            **files.client.certificate.der()
        );
    }
    assert_eq!(files.whoami(&open, ANONYMOUS, "").unwrap(), None);
    fails(files.whoami(&mutual, ANONYMOUS, ""), Tls, "the server requires a certificate");

    let name = format!("shm://tls-{}", process::id());
    let _local =
        vault().listen(format!("{name}?{}idle=sleep", files.query(SERVER))).start().unwrap();
    let shared = SharedConnection::lazy(format!("{name}?{}", files.query(CLIENT)));
    assert!(VaultClient::new(shared).whoami().wait().unwrap().is_some());
}

#[test]
fn a_long_list_of_cas_works_even_without_line_breaks_between_them() {
    let files = Files::new("many");
    let others = (0..400).map(|index| Ca::new(&format!("{index:0200}")).0.pem());
    let all: Vec<_> = others.chain([files.ca.0.pem()]).collect();
    files.write("ca", &all.iter().map(|pem| pem.trim_end()).collect::<String>());
    assert!(files.whoami(&files.serve(SERVER).unwrap(), CLIENT, "").unwrap().is_some());
    fails(files.serve(["ca", "server.key", ""]), InvalidSettings, "over 64 KiB");
}

#[test]
fn a_certificate_that_is_refused_gives_its_cause_whichever_side_has_it() {
    let files = Files::new("refused");
    let expire =
        |params: &mut rcgen::CertificateParams| params.not_after = rcgen::date_time_ymd(2001, 1, 1);
    files.store("expired", &files.ca.issue_with(&["127.0.0.1"], expire));
    files.store("foreign", &Ca::new("theirs").issue(&["127.0.0.1"]));
    files.store("namesake", &Ca::new("ours").issue(&["127.0.0.1"]));
    let good = files.serve(SERVER).unwrap();
    for (name, cause) in
        [("expired", "has expired"), ("foreign", "unknown CA"), ("namesake", "unknown CA")]
    {
        let bad = [name, &format!("{name}.key"), "ca"];
        assert!(
            fails(files.whoami(&files.serve(bad).unwrap(), CLIENT, ""), Tls, cause)
                .contains("the server's certificate")
        );
        assert!(
            fails(files.whoami(&good, bad, ""), Tls, cause).contains("this side's certificate")
        );
    }
    let as_ca = |params: &mut rcgen::CertificateParams| {
        params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained)
    };
    files.store("issuer", &files.ca.issue_with(&["127.0.0.1"], as_ca));
    let issuer = files.serve(["issuer", "issuer.key", "ca"]).unwrap();
    fails(files.whoami(&issuer, CLIENT, ""), Tls, "CA:FALSE");
    fails(files.whoami(&good, CLIENT, "tls_name=other.example"), Tls, "the wrong name");
    assert!(files.whoami(&good, CLIENT, "").is_ok());
}

#[test]
fn a_bad_file_is_named_and_never_quoted() {
    let files = Files::new("bad");
    let key = files.client.key.serialize_pem();
    files.write("one line", &key.replace('\n', " "));
    files.write("cut", &key[..60]);
    files.write("locked", &key.replace("PRIVATE", "ENCRYPTED PRIVATE"));
    let (good, secret) = (files.serve(SERVER).unwrap(), key.lines().nth(1).unwrap());
    for (bad, cause) in [
        (["server", "client.key", "ca"], "does not match"),
        (["absent", "server.key", "ca"], "`tls_cert` file"),
        (["server", "server.key", "absent"], "No such file"),
        (["server", "server.key", "."], "not an ordinary file"),
        (["client", "one line", "ca"], "no private key"),
        (["client", "cut", "ca"], "no private key"),
        (["client", "locked", "ca"], "passphrase"),
        (["one line", "client.key", "ca"], "no certificate"),
        (["server", "", "ca"], "go together"),
    ] {
        for message in [
            fails(files.serve(bad), InvalidSettings, cause),
            fails(files.whoami(&good, bad, ""), InvalidSettings, cause),
        ] {
            assert!(!message.contains(&secret[..24]) && !message.contains(", 45, "), "{message}");
        }
    }
    fails(files.serve(ANONYMOUS), InvalidSettings, "a server needs `tls_cert`");
    fails(
        files.whoami(&good, ["client", "client.key", ""], ""),
        InvalidSettings,
        "a client needs `tls_ca`",
    );
    for pasted in [&key, secret, &format!("LS0tLS1CRUdJTi{secret}==")] {
        let connected = Connection::connect(format!("tcp://127.0.0.1:1?tls_key={pasted}"));
        assert!(!fails(connected, InvalidAddress, "the path of a file").contains(secret));
    }
}

#[test]
fn a_side_that_asks_for_tls_never_goes_without() {
    let files = Files::new("never");
    let (secure, plain) = (files.serve(SERVER).unwrap(), files.serve([""; 3]).unwrap());
    fails(files.whoami(&secure, [""; 3], ""), Tls, "the server requires it");
    fails(files.whoami(&plain, CLIENT, ""), Tls, "the server has none");
    fails(files.whoami(&plain, [""; 3], "tls_name=localhost"), InvalidSettings, "add `tls_ca`");

    let list = format!("shm://absent?{}, {}", files.query(CLIENT), plain.addresses()[0]);
    fails(Connection::connect(list), InvalidAddress, "give each address");
    let members = [
        format!("{}?{}", secure.addresses()[0], files.query(CLIENT)),
        plain.addresses()[0].to_string(),
    ];
    fails(Pool::new(&members), InvalidAddress, "give each member");
    fails(Pool::new(&members[..1]).unwrap().add(&members[1]), InvalidAddress, "give each member");
    let builder =
        Connection::builder().tls(files.ca.client(&files.client)).settings(Default::default());
    fails(
        builder.connect(format!("shm://absent, {}", plain.addresses()[0])),
        spinrpc::ErrorKind::NotListening,
        "only one side",
    );
    let (ours, query) = (files.ca.server(&files.client), files.query(["server", "server.key", ""]));
    fails(
        vault().tls(ours).listen(format!("tcp://127.0.0.1:0?{query}")).start(),
        InvalidSettings,
        "only one of them",
    );
    let builder = Connection::builder().tls(files.ca.client(&files.client));
    fails(
        builder.connect(format!("{}?{}", secure.addresses()[0], files.query(ANONYMOUS))),
        InvalidSettings,
        "only one of them",
    );
    let clients_only = spinrpc::Settings::new().tls_client(files.ca.client(&files.client));
    fails(
        vault().settings(clients_only).listen("tcp://127.0.0.1:0").start(),
        InvalidSettings,
        "no certificate to serve with",
    );
}

#[test]
fn a_server_takes_up_renewed_files_and_keeps_the_old_ones_until_both_are_there() {
    let files = Files::new("renewed");
    let (server, renewed) = (files.serve(SERVER).unwrap(), files.ca.issue(&["renewed.example"]));
    let old =
        VaultClient::connect(format!("{}?{}", server.addresses()[0], files.query(CLIENT))).unwrap();
    files.write("server", &renewed.certificate.pem());
    assert!(files.whoami(&server, CLIENT, "").is_ok());
    files.store("server", &renewed);
    fails(files.whoami(&server, CLIENT, ""), Tls, "the wrong name");
    assert!(
        files.whoami(&server, CLIENT, "tls_name=renewed.example").is_ok()
            && old.whoami().wait().is_ok()
    );
}

#[test]
fn a_ca_that_is_removed_is_trusted_no_longer_while_the_servers_own_files_are_unusable() {
    let files = Files::new("removed");
    files.write("clients", &files.ca.0.pem());
    let (server, successor) =
        (files.serve(["server", "server.key", "clients"]).unwrap(), Ca::new("next"));
    files.store("newcomer", &successor.issue(&["client"]));
    files.write("clients", &successor.0.pem());
    fs::remove_file(files.folder.join("server.key")).unwrap();
    fails(files.whoami(&server, CLIENT, ""), Tls, "unknown CA");
    assert!(files.whoami(&server, ["newcomer", "newcomer.key", "ca"], "").is_ok());
}
