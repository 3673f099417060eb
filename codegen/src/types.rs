//! How a type in a signature travels. A macro sees only spelling, so this goes by spelling; a type
//! under another name has the same bytes on the wire, and only misses a shortcut.

use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;
use syn::visit_mut::{self, VisitMut};
use syn::{
    GenericArgument, Lifetime, PathArguments, PathSegment, Type, TypeParamBound, TypePath,
    parse_quote_spanned,
};

/// A span for generated code: the compiler's errors point at `tokens`, and lints leave it alone.
pub fn at(tokens: &impl Spanned) -> Span {
    Span::mixed_site().located_at(tokens.span())
}

/// Sees through the invisible groups that `macro_rules!` puts around a type.
fn peel(ty: &Type) -> &Type {
    match ty {
        Type::Group(group) => peel(&group.elem),
        Type::Paren(paren) => peel(&paren.elem),
        _ => ty,
    }
}

fn named<'a>(ty: &'a Type, name: &str) -> Option<&'a PathSegment> {
    let Type::Path(path) = peel(ty) else { return None };
    path.path.segments.last().filter(|last| last.ident == name)
}

fn referent(ty: &Type) -> Option<&Type> {
    let Type::Reference(reference) = peel(ty) else { return None };
    Some(peel(&reference.elem))
}

pub fn is_byte_slice(ty: &Type) -> bool {
    matches!(referent(ty), Some(Type::Slice(slice)) if named(&slice.elem, "u8").is_some())
}

pub fn is_byte_vec(ty: &Type) -> bool {
    named(ty, "Vec").and_then(first_argument).is_some_and(|element| named(element, "u8").is_some())
}

fn arguments(segment: &PathSegment) -> impl Iterator<Item = &GenericArgument> {
    match &segment.arguments {
        PathArguments::AngleBracketed(arguments) => Some(&arguments.args).into_iter().flatten(),
        _ => None.into_iter().flatten(),
    }
}

fn first_argument(segment: &PathSegment) -> Option<&Type> {
    let GenericArgument::Type(ty) = arguments(segment).next()? else { return None };
    Some(ty)
}

/// One of our own types: `name`, or `spinrpc::name`.
fn ours<'a>(ty: &'a Type, name: &str) -> Option<&'a PathSegment> {
    let Type::Path(TypePath { path, .. }) = peel(ty) else { return None };
    named(ty, name).filter(|_| path.segments.len() == 1 || path.segments[0].ident == "spinrpc")
}

pub fn is_context(ty: &Type) -> bool {
    referent(ty).is_some_and(|referent| ours(referent, "Context").is_some())
}

/// The `T` of our `name<T>`.
pub fn wrapped<'a>(ty: &'a Type, name: &str) -> Option<&'a Type> {
    first_argument(ours(ty, name)?)
}

/// The `T` of `impl Stream<Item = T>`.
pub fn stream_item(ty: &Type) -> Option<&Type> {
    let Type::ImplTrait(bounds) = peel(ty) else { return None };
    let stream = bounds.bounds.iter().find_map(|bound| match bound {
        TypeParamBound::Trait(bound) => {
            bound.path.segments.last().filter(|last| last.ident == "Stream")
        }
        _ => None,
    });
    let GenericArgument::AssocType(item) = arguments(stream?).next()? else { return None };
    Some(&item.ty)
}

/// The `T` of a `Result<T, E>`, or if it `takes_alias` of any type whose name ends in `Result`.
pub fn success(ty: &Type, takes_alias: bool) -> Option<&Type> {
    let Type::Path(path) = peel(ty) else { return None };
    let result = path.path.segments.last().filter(|last| {
        last.ident == "Result" || (takes_alias && last.ident.to_string().ends_with("Result"))
    })?;
    arguments(result).find_map(|argument| match argument {
        GenericArgument::Type(ty) => Some(ty),
        _ => None,
    })
}

pub fn is_unit(ty: &Type) -> bool {
    matches!(peel(ty), Type::Tuple(tuple) if tuple.elems.is_empty())
}

/// The owner of what `&referent` borrows.
fn owner(referent: &Type) -> Type {
    let span = at(referent);
    match referent {
        Type::Slice(syn::TypeSlice { elem, .. }) => {
            parse_quote_spanned!(span=> ::std::vec::Vec<#elem>)
        }
        _ if named(referent, "str").is_some() => parse_quote_spanned!(span=> ::std::string::String),
        _ if named(referent, "Path").is_some_and(|path| path.arguments.is_none()) => {
            parse_quote_spanned!(span=> <#referent as ::std::borrow::ToOwned>::Owned)
        }
        _ => referent.clone(),
    }
}

/// Renames every lifetime, and optionally replaces every reference with its owner.
struct Detach {
    lifetime: &'static str,
    own: bool,
}

impl VisitMut for Detach {
    fn visit_lifetime_mut(&mut self, lifetime: &mut Lifetime) {
        *lifetime = Lifetime::new(self.lifetime, lifetime.span());
    }

    fn visit_type_mut(&mut self, ty: &mut Type) {
        while let Some(owner) = referent(ty).filter(|_| self.own).map(owner) {
            *ty = owner;
        }
        visit_mut::visit_type_mut(self, ty);
    }
}

/// What a client gets for a method that returns `ty`, which may borrow from the service.
pub fn owned(ty: &Type) -> Type {
    let mut ty = ty.clone();
    Detach { lifetime: "'static", own: true }.visit_type_mut(&mut ty);
    ty
}

/// `ty` without the lifetimes of its references.
pub fn without_lifetimes(ty: &Type) -> Type {
    struct Elide;
    impl VisitMut for Elide {
        fn visit_type_reference_mut(&mut self, reference: &mut syn::TypeReference) {
            reference.lifetime = None;
            self.visit_type_mut(&mut reference.elem);
        }
    }
    let mut ty = ty.clone();
    Elide.visit_type_mut(&mut ty);
    ty
}

/// An expression that serializes `value`. Left alone, serde would walk bytes one at a time.
pub fn encoded(value: &impl quote::ToTokens, ty: &Type) -> TokenStream {
    if is_byte_slice(ty) || is_byte_vec(ty) {
        quote_spanned!(at(ty)=> ::spinrpc::__private::ByteSlice::new(&#value[..]))
    } else {
        quote_spanned!(at(ty)=> &#value)
    }
}

/// The type to decode in place of `ty`, and the expression that makes a `ty` of that `value`.
pub fn decoded(value: &impl quote::ToTokens, ty: &Type) -> (TokenStream, TokenStream) {
    if is_byte_vec(ty) {
        return (quote!(::spinrpc::__private::ByteVec), quote!(#value.0));
    }
    // Of all references, only these two can point into the request.
    let borrows = |referent: &Type| is_byte_slice(ty) || named(referent, "str").is_some();
    let (mut ty, value) = match referent(ty) {
        Some(referent) if !borrows(referent) => (owner(referent), quote!(&#value)),
        _ => (ty.clone(), quote!(#value)),
    };
    Detach { lifetime: "'_", own: false }.visit_type_mut(&mut ty);
    (quote!(#ty), value)
}
