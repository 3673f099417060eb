//! Checks a trait. Every misuse is reported, each on the user's own tokens.

use std::collections::BTreeSet;

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::visit_mut::{self, VisitMut};
use syn::{
    Attribute, Error, FnArg, GenericParam, Ident, Item, ItemTrait, LitStr, Pat, PatType,
    ReturnType, Signature, TraitItem, TraitItemFn, Type, parse_quote_spanned,
};

use crate::model::{Argument, Codec, Fallibility, Method, Output, Parameter, Service};
use crate::types;

/// The longest tuple that serde knows.
const MAX_ARGUMENTS: usize = 16;

/// The attributes that are ours. The compiler does not know them.
const MARKS: [&str; 4] = ["oneway", "run_to_completion", "idempotent", "fallible"];
const WIRE: &str = "wire";

#[derive(Default)]
struct Checker(Option<Error>);

pub fn service(arguments: TokenStream, input: TokenStream) -> syn::Result<Service> {
    let mut item = match syn::parse2(input)? {
        Item::Trait(item) => item,
        other => return Err(Error::new_spanned(other, "`#[service]` goes on a trait")),
    };
    let mut checker = Checker::default();
    if !arguments.is_empty() {
        checker.refuse(arguments, "`#[service]` takes no arguments");
    }
    if !item.generics.params.is_empty() {
        checker
            .refuse(&item.generics, "a service cannot be generic: both peers must know its types");
    }
    if let Some(mark) = named(&item.attrs, &["fallible"]).next() {
        checker.refuse(mark, "`#[fallible]` goes on each method whose `Err` is to fail its call");
    }
    let (wire_name, codec) = checker.wire(&item.attrs, &item.ident);
    let (codec, mut methods) = (codec.unwrap_or(Codec::Bincode), Vec::new());
    for member in &item.items {
        if let TraitItem::Fn(method) = member {
            methods.push(checker.method(method, codec));
        } else {
            checker.refuse(member, "a service has only methods; move this out of the trait");
        }
    }
    let unconditional = methods.iter().filter(|method| method.conditions.is_empty());
    checker.refuse_doubles(unconditional.map(|method| (&method.name, &method.wire_name)));
    remove_marks(&mut item);
    checker.0.map_or(Ok(Service { item, wire_name, methods }), Err)
}

pub fn remove_marks(item: &mut ItemTrait) {
    let is_theirs =
        |attr: &Attribute| !MARKS.iter().chain(&[WIRE]).any(|mark| attr.path().is_ident(mark));
    item.attrs.retain(is_theirs);
    for member in &mut item.items {
        let TraitItem::Fn(method) = member else { continue };
        method.attrs.retain(is_theirs);
        for input in &mut method.sig.inputs {
            if let FnArg::Typed(input) = input {
                input.attrs.retain(|attr| !attr.path().is_ident(WIRE));
            }
        }
    }
}

/// The attributes that have one of these names.
fn named<'a>(attrs: &'a [Attribute], names: &[&str]) -> impl Iterator<Item = &'a Attribute> {
    attrs.iter().filter(|attr| names.iter().any(|name| attr.path().is_ident(name)))
}

impl Checker {
    fn refuse(&mut self, tokens: impl ToTokens, message: &str) {
        let error = Error::new_spanned(tokens, message);
        match &mut self.0 {
            Some(errors) => errors.combine(error),
            None => self.0 = Some(error),
        }
    }

    fn refuse_doubles<'a>(&mut self, names: impl Iterator<Item = (&'a Ident, &'a String)>) {
        let mut seen = BTreeSet::new();
        for (name, wire_name) in names.filter(|(_, wire_name)| !seen.insert(*wire_name)) {
            self.refuse(name, &format!("the name `{wire_name}` is already taken on the wire"));
        }
    }

    /// Reads `#[wire(name = "…", codec = "…")]`. Without a name, it is `ident`'s.
    fn wire(&mut self, attrs: &[Attribute], ident: &Ident) -> (String, Option<Codec>) {
        let (mut name, mut codec) = (ident.unraw().to_string(), None);
        for attr in named(attrs, &[WIRE]) {
            let parsed = attr.parse_nested_meta(|meta| {
                let value = meta.value()?.parse::<LitStr>()?.value();
                match (meta.path.require_ident()?.to_string().as_str(), value.as_str()) {
                    ("name", _) => name = value,
                    ("codec", "bincode") => codec = Some(Codec::Bincode),
                    ("codec", "msgpack") => codec = Some(Codec::Msgpack),
                    _ => return Err(meta.error("")),
                }
                Ok(())
            });
            if parsed.is_err() {
                self.refuse(
                    attr,
                    r#"`wire` takes `name = "…"`, and `codec = "bincode"` or `"msgpack"`"#,
                );
            }
        }
        (name, codec)
    }

    fn method(&mut self, TraitItemFn { attrs, sig, .. }: &TraitItemFn, codec: Codec) -> Method {
        self.signature(sig);
        let (wire_name, own_codec) = self.wire(attrs, &sig.ident);
        let marks = MARKS.map(|mark| named(attrs, &[mark]).last());
        for mark in marks.iter().flatten().filter(|mark| mark.meta.require_path_only().is_err()) {
            self.refuse(mark, "this attribute takes no arguments");
        }
        let [one_way, run_to_completion, idempotent, fallible] = marks;
        let (parameters, reply) = self.parameters(sig);
        let (output, fallibility) = self.output(sig, reply, fallible);
        let method = Method {
            name: sig.ident.clone(),
            wire_name,
            codec: own_codec.unwrap_or(codec),
            is_idempotent: idempotent.is_some(),
            conditions: named(attrs, &["cfg"]).cloned().collect(),
            notes: named(attrs, &["doc", "deprecated", "allow"]).cloned().collect(),
            is_async: sig.asyncness.is_some(),
            is_one_way: one_way.is_some(),
            runs_to_completion: run_to_completion.is_some(),
            generics: sig.generics.clone(),
            parameters,
            output,
            fallibility,
        };
        self.refuse_doubles(
            method.arguments().map(|argument| (&argument.name, &argument.wire_name)),
        );
        let gives_nothing = matches!(&method.output, Output::Returned(ty) if types::is_unit(ty));
        match (one_way, &method.output, method.incoming()) {
            (Some(mark), _, incoming) if !gives_nothing || incoming.is_some() => {
                self.refuse(mark, "a one-way method has no result, `Reply` or stream");
            }
            (_, Output::Deferred(ty), Some(_)) => {
                self.refuse(
                    ty,
                    "a method that takes `Incoming` returns its result; it has no `Reply`",
                );
            }
            (_, Output::Returned(_), Some(item)) if !method.is_async => {
                self.refuse(
                    item,
                    "a method that reads `Incoming` must be an `async fn`, or return a stream",
                );
            }
            _ => {}
        }
        method
    }

    /// `reply` is the `T` of a `Reply<T>` that the method takes.
    fn output(
        &mut self,
        sig: &Signature,
        reply: Option<Type>,
        fallible: Option<&Attribute>,
    ) -> (Output, Fallibility) {
        let mut returned = match &sig.output {
            ReturnType::Default => parse_quote_spanned!(sig.ident.span()=> ()),
            ReturnType::Type(_, ty) => (**ty).clone(),
        };
        let peel = |ty: &mut Type, takes_alias: bool| {
            let success = types::success(ty, takes_alias).cloned();
            success.filter(|_| fallible.is_some()).map(|success| *ty = success).is_some()
        };
        let result = peel(&mut returned, true);
        let mut item = types::stream_item(&returned).cloned();
        // Inside a `Result`, an item need not be one, and may be a `SearchResult<T>`.
        let items = item.as_mut().is_some_and(|item| peel(item, !result));
        if fallible.is_none()
            && types::success(&returned, true).and_then(types::stream_item).is_some()
        {
            self.refuse(&returned, "a method whose stream may fail to open needs `#[fallible]`");
        }
        if let Some(mark) = fallible.filter(|_| !result && !items) {
            self.refuse(mark, "a `#[fallible]` method returns a `Result<T>`, or a stream of them; a `Reply` has `fail`");
        }
        if reply.is_some() && !types::is_unit(&returned) {
            self.refuse(
                &returned,
                "a method that takes a `Reply` answers through it, and returns nothing",
            );
        }
        let output = match (reply, item) {
            (Some(ty), _) => Output::Deferred(self.checked(&ty)),
            (None, Some(item)) => Output::Stream(self.checked(&item)),
            (None, None) => Output::Returned(self.checked(&returned)),
        };
        (output, Fallibility { result, items })
    }

    fn checked(&mut self, ty: &Type) -> Type {
        let mut ty = ty.clone();
        self.visit_type_mut(&mut ty);
        ty
    }

    fn signature(&mut self, sig: &Signature) {
        let name = sig.ident.unraw();
        if name == "new" || name == "connect" {
            self.refuse(
                &sig.ident,
                &format!("the client needs the name `{name}`; rename this method"),
            );
        }
        if let Some(unsafety) = &sig.unsafety {
            self.refuse(unsafety, "a method that any peer can call cannot be `unsafe`");
        }
        for param in
            sig.generics.params.iter().filter(|param| !matches!(param, GenericParam::Lifetime(_)))
        {
            self.refuse(param, "a method cannot be generic: both peers must know its types");
        }
        let shared =
            "a method takes `&self`, since calls overlap; keep state in a `Cell` or a `RefCell`";
        match sig.receiver() {
            Some(receiver) if receiver.reference.is_some() && receiver.mutability.is_none() => {}
            Some(receiver) => self.refuse(receiver, shared),
            None => self.refuse(&sig.ident, "a method takes `&self` first"),
        }
    }

    /// Also returns the `T` of a `Reply<T>`.
    fn parameters(&mut self, sig: &Signature) -> (Vec<Parameter>, Option<Type>) {
        let (mut parameters, mut reply, mut has_incoming, mut arguments) =
            (Vec::new(), None, false, 0);
        for input in &sig.inputs {
            let FnArg::Typed(input) = input else { continue };
            if let Some(condition) = named(&input.attrs, &["cfg"]).next() {
                self.refuse(
                    condition,
                    "an argument cannot be conditional; put `cfg` on the method",
                );
            }
            parameters.push(if types::is_context(&input.ty) {
                Parameter::Context
            } else if let Some(result) = types::wrapped(&input.ty, "Reply") {
                if reply.replace(result.clone()).is_some() {
                    self.refuse(input, "a call has one answer, so a method takes one `Reply`");
                }
                Parameter::Reply
            } else if let Some(item) = types::wrapped(&input.ty, "Incoming") {
                if std::mem::replace(&mut has_incoming, true) {
                    self.refuse(input, "a method takes one `Incoming`; make its items an enum");
                }
                if types::owned(item).to_token_stream().to_string()
                    != item.to_token_stream().to_string()
                {
                    self.refuse(
                        item,
                        "an item of `Incoming` outlives its packet, so it cannot borrow",
                    );
                }
                Parameter::Incoming(Box::new(self.checked(item)))
            } else {
                arguments += 1;
                Parameter::Argument(Box::new(self.argument(input, arguments)))
            });
        }
        (parameters, reply)
    }

    /// `number` counts from 1.
    fn argument(&mut self, input: &PatType, number: usize) -> Argument {
        if number == MAX_ARGUMENTS + 1 {
            self.refuse(input, "a method has at most 16 arguments; group some in a struct");
        }
        let name = match &*input.pat {
            Pat::Ident(pattern) => pattern.ident.clone(),
            other => format_ident!(
                "argument_{number}",
                span = Span::mixed_site().located_at(other.span())
            ),
        };
        let (wire_name, codec) = self.wire(&input.attrs, &name);
        if codec.is_some() {
            self.refuse(input, "a codec is for a whole method");
        }
        // An underscore only says that one side does not use it.
        let wire_name = wire_name.strip_prefix('_').unwrap_or(&wire_name).into();
        Argument { name, wire_name, ty: self.checked(&input.ty) }
    }
}

/// Finds types that cannot cross the wire, at any depth.
impl VisitMut for Checker {
    fn visit_type_mut(&mut self, ty: &mut Type) {
        let message = match &*ty {
            Type::ImplTrait(_) => {
                "name the type: the peer cannot decode an `impl Trait`, but for a whole result of `impl Stream<Item = T>`"
            }
            Type::Reference(reference) if reference.mutability.is_some() => {
                "a change through `&mut` would not reach the peer; return the value"
            }
            Type::Path(path)
                if path.path.segments.first().is_some_and(|first| first.ident == "Self") =>
            {
                "name the type: the client does not know `Self`"
            }
            _ => return visit_mut::visit_type_mut(self, ty),
        };
        self.refuse(ty, message);
    }
}
